name: corpus
data_path: 0.7 data/manual 0.295 data/code 0.005 data/scraped
seq_length: 32
micro_batch_size: 1
global_batch_size: 4
