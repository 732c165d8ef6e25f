# Batches of similar length. Set max_tokens or max_sentences.
defaults:
  - /megasamplers_schema/token_budget@_here_
  - _self_

name: token_budget
