# Four jobs with one English decoder. Each task has its own encoder, and its own START token in the decoder.
decoders:
  english: {type: lstm, copy: true}
tasks:
  translate:
    data:
      train:
        source: ${CONDGEN_DATA}/multi30k/raw/train.de.gz
        target: ${CONDGEN_DATA}/multi30k/raw/train.en.gz
      dev:
        source: ${CONDGEN_DATA}/multi30k/raw/val.de.gz
        target: ${CONDGEN_DATA}/multi30k/raw/val.en.gz
      test:
        source: ${CONDGEN_DATA}/multi30k/raw/test_2016_flickr.de.gz
        target: ${CONDGEN_DATA}/multi30k/raw/test_2016_flickr.en.gz
      drop_overlap: true            # Multi30k describes Flickr8k's pictures too, and splits them differently
    encoder: text
    decoder: english
    metrics: [bleu]
  describe:
    data:
      source: mr
      target: ref
      train: ${CONDGEN_DATA}/e2e/trainset.csv.gz
      dev: ${CONDGEN_DATA}/e2e/devset.csv.gz
      test: ${CONDGEN_DATA}/e2e/testset_w_refs.csv.gz
    encoder: {type: table, hidden: 128, substitute: [name, near]}
    decoder: english
    metrics: [{type: bleu, lowercase: true}]
    weight: 0.3                     # it has the most text, and the least to learn
  summarize:
    data:
      source: lead
      target: headline
      train: ${CONDGEN_DATA}/reuters/train.jsonl.gz
      dev: ${CONDGEN_DATA}/reuters/dev.jsonl.gz
      test: ${CONDGEN_DATA}/reuters/test.jsonl.gz
    encoder: text
    decoder: english
    metrics: [rouge1]
    weight: 1.5
  caption:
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
      drop_overlap: true
    encoder: {type: image, backbone: resnet50}
    decoder: english
    metrics: [bleu4]
    weight: 0.6
train: {epochs: 2.5, learning_rate: 0.01}
