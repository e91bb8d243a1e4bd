# Tunes the captions of flickr8k.yaml on CIDEr itself. First train that into runs/flickr8k.
from: ../runs/flickr8k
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
metrics: [cider, bleu4, bleu1]
train: {objective: risk, steps: 400}
