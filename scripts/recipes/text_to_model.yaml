name: corpus
data_path: 0.7 manual 0.295 code 0.005 scraped
seq_length: 32
micro_batch_size: 1
global_batch_size: 4
