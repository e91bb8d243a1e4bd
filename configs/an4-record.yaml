# A record from a recording: the words of CMU's AN4 (Acero, 1993), and their count.
plugins: [../examples/counted_words.py]   # makes the records; 'evaluate' needs it as --plugin
data:
  format: counted_words
  train: {path: "${CONDGEN_DATA}/an4/etc/an4_train.transcription", group_by: speaker}
  test: ${CONDGEN_DATA}/an4/etc/an4_test.transcription
  split: {dev: 0.1}                 # whole speakers, since the test's are new too
encoder: audio
decoder:
  type: lstm
  hidden: 128
  input_feeding: true
  tokenizer: record                 # the inferred schema makes a label of each of the hundred words
metrics: [field_f1, exact_match]
train: {epochs: 60, batch_tokens: 300}
