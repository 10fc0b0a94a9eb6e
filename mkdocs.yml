site_name: neutral_train
use_directory_urls: false  # So that the built site opens from disk.
exclude_docs: "*.py*"
validation: {omitted_files: warn, unrecognized_links: warn, anchors: warn}

theme:
  name: material
  font: false  # Nothing is fetched from elsewhere.
  features: [navigation.sections, navigation.footer, toc.integrate, content.code.copy]

markdown_extensions: [pymdownx.superfences, {toc: {permalink: true, toc_depth: 4}}]

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [., backends]
          options:
            extensions: [docs/fence_examples.py]
            heading_level: 3
            show_root_heading: true
            show_source: false
            show_bases: false
            merge_init_into_class: true
            inherited_members: true
            separate_signature: true
            show_signature_annotations: true
            filters: ["!^_", "!^test_"]
            docstring_options: {warnings: false}

nav:
  - Home: index.md
  - getting-started.md
  - Tutorials: [tutorial-pytorch.md, tutorial-gluon.md, tutorial-port.md]
  - Training:
      - trainer.md
      - step.md
      - rates.md
      - data.md
      - logging.md
      - checkpoints.md
      - runs.md
      - weights.md
      - distributed.md
      - transformers.md
      - debugging.md
      - onnx.md
  - Without code: [classification.md, centernet.md, cli.md]
  - MXNet: [mxnet.md, gluon-on-pytorch.md, converting.md, operators.md, porting.md, differences.md]
  - Moving here: [from-lightning.md, from-gluon.md, from-core-pytorch-utils.md]
  - Extending: [tasks.md, backends.md, architecture.md]
  - Reference: [api.md, reference.md, reference-backends.md, benchmarks.md]
