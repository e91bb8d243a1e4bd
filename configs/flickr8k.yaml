# Captions for photographs, on Flickr8k (Hodosh et al., 2013).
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
# The backbone is frozen: it runs once for each picture, and a second run finds its features cached.
encoder: {type: image, backbone: resnet50, dropout: 0.1}
decoder: {type: lstm, tokenizer: {lowercase: true}}
metrics: [bleu4, bleu1, cider]
train: {epochs: 4, learning_rate: 0.01, dropout: 0.3}
