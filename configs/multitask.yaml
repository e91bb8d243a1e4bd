# Four jobs with one English decoder. Each task has its own encoder, and its own START token in the decoder.
decoders:
  english: {type: lstm, copy: true, hidden: 384, embedding: 256, tokenizer: {size: 6000}}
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
    encoder: {type: text, hidden: 384, embedding: 256}
    decoder: english
    metrics: [bleu]
    weight: 5                       # the passes that each task's own recipe makes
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
    weight: 1.2                     # it has the most text, and the least to learn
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
    weight: 6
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
    encoder: {type: image, backbone: resnet50, hidden: 384, dropout: 0.1}
    decoder: english
    metrics: [bleu4]
    weight: 3.5
train: {epochs: 3.2, batch_tokens: 1500, dropout: 0.25, validate_every: 1500}
