site_name: condgen
site_dir: build/site
use_directory_urls: false  # so that the pages also open from the disk
theme:
  name: readthedocs
  highlightjs: false  # it would be fetched from another host
exclude_docs: "*.py"
hooks: [docs/site_hooks.py]

validation:
  omitted_files: warn
  anchors: warn

plugins:
  - search
  - autorefs  # listed so that it is set up before the hooks, which adjust it
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            heading_level: 3
            show_root_heading: true
            show_source: false
            show_labels: false
            show_if_no_docstring: true
            members_order: source
            inherited_members: true  # from condgen's own base classes; torch's and pydantic's are not loaded
            filters: ["!^_", "!^model_config$"]
            merge_init_into_class: true
            separate_signature: true
            show_signature_annotations: true
            signature_crossrefs: true
            line_length: 100

nav:
  - index.md
  - tutorials.md
  - Train:
      - data.md
      - formats.md
      - configuration.md
      - models.md
      - records.md
      - pretrained.md
      - training.md
      - multitask.md
      - teaching.md
  - Use a model:
      - search.md
      - confidence.md
      - llm.md
      - metrics.md
      - experiments.md
      - commands.md
      - python.md
      - serving.md
      - export.md
      - javascript.md
  - Extend:
      - plugins.md
      - architecture.md
      - CONTRIBUTING.md
      - CHANGELOG.md
  - Reference:
      - options.md
      - reference/models.md
      - reference/plugins.md
      - reference/nn.md
      - model-folder.md
      - limits.md
      - results.md
