# Spoken letters, numbers and commands, from scratch: CMU's AN4 (Acero, 1993).
data:
  format: sphinx
  train: {path: "${CONDGEN_DATA}/an4/etc/an4_train.transcription", group_by: speaker}
  test: ${CONDGEN_DATA}/an4/etc/an4_test.transcription
  split: {dev: 0.1}                 # whole speakers, since the test's are new too
encoder: audio
decoder:
  type: lstm
  hidden: 128
  input_feeding: true               # attention then knows where it was, and seldom skips or repeats a letter
  tokenizer: words                  # AN4 has only about a hundred
metrics: [wer]
train: {epochs: 60, batch_tokens: 300}
