# Captions for Flickr8k from a frozen DINOv2, which runs once for each picture.
data:
  path: ${CONDGEN_DATA}/flickr8k/Flickr8k.token.txt
  format: flickr
  root: ${CONDGEN_DATA}/flickr8k/images
  train:
    only: ${CONDGEN_DATA}/flickr8k/Flickr_8k.trainImages.txt
  dev:
    only: ${CONDGEN_DATA}/flickr8k/Flickr_8k.devImages.txt
  test:
    only: ${CONDGEN_DATA}/flickr8k/Flickr_8k.testImages.txt
encoder: {type: pretrained, model: facebook/dinov2-small, grid: 4}
decoder: {type: lstm, tokenizer: {lowercase: true}}
metrics: [bleu4, bleu1, cider]
train: {epochs: 4, learning_rate: 0.01, dropout: 0.3}
