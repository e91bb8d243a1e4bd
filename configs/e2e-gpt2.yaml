# E2E's tables into GPT-2. The table encoder learns a prefix, and GPT-2 learns only LoRA adapters.
data:
  source: mr
  target: ref
  train: ${CONDGEN_DATA}/e2e/trainset.csv.gz
  dev:
    path: ${CONDGEN_DATA}/e2e/devset.csv.gz
    first: 800   # validation scores every reference, which is slow with GPT-2
  test: ${CONDGEN_DATA}/e2e/testset_w_refs.csv.gz
encoder: {type: table, hidden: 128}
decoder: {type: pretrained, model: openai-community/gpt2, lora: 8, dropout: 0}
metrics:
  - {type: bleu, lowercase: true}   # as the challenge scored it
  - stated_values
  - invented_numbers
train: {minutes: 30, batch_tokens: 400, label_smoothing: 0.1, validate_every: 10000}   # only the end is validated
search: {precision: auto}
