# AN4 with whisper-tiny, tuned on clips that are cut to their length.
data:
  format: sphinx
  train: {path: "${CONDGEN_DATA}/an4/etc/an4_train.transcription", group_by: speaker}
  test: ${CONDGEN_DATA}/an4/etc/an4_test.transcription
  split: {dev: 0.1}
encoder: {type: pretrained, model: openai/whisper-tiny}
decoder: {type: pretrained, model: openai/whisper-tiny, language: en}
metrics: [wer]
train: {epochs: 4}
