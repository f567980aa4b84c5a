site_name: rowfeed
site_description: Parquet files as shuffled training batches, with every row exactly once.
site_dir: build/site
strict: true
validation: { omitted_files: warn, absolute_links: warn, unrecognized_links: warn, anchors: warn }
hooks: [docs/hooks.py]
watch: [README.md, examples, src]
exclude_docs: |
  hooks.py
  requirements.txt
  __pycache__/

theme:
  name: material
  # Web fonts would be fetched from another host.
  font: false
  icon: { logo: material/table-arrow-right }
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
      primary: teal
      toggle: { icon: material/weather-night, name: Switch to dark mode }
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
      primary: teal
      toggle: { icon: material/weather-sunny, name: Switch to light mode }

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true, toc_depth: 3 }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            extensions: ["docs/hooks.py:WithoutAnnotations"]
            docstring_options: { warn_missing_types: false }
            docstring_section_style: list
            filters: ["!^_"]
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_labels: false
            show_overloads: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
            line_length: 88

nav:
  - Introduction: index.md
  - install.md
  - quickstart.md
  - concepts.md
  - Guides:
      - guides/tabular.md
      - guides/ranking.md
      - guides/time-series.md
      - guides/images-and-audio.md
      - guides/pretraining.md
      - guides/fine-tuning.md
      - guides/batches-by-length.md
      - guides/many-gpus.md
      - guides/changing-runs.md
      - guides/random-access.md
      - guides/cloud-data.md
      - guides/preprocessing.md
      - guides/slow-loading.md
      - guides/migrating.md
  - In depth:
      - topics/sample-data.md
      - topics/datasets.md
      - topics/columns.md
      - topics/features.md
      - topics/epochs.md
      - topics/mixing.md
      - topics/transforms.md
      - topics/devices.md
      - topics/text-files.md
      - topics/tokenizing.md
      - topics/chats.md
      - topics/packing.md
  - Reference:
      - reference/index.md
      - reference/loader.md
      - reference/sources.md
      - reference/specs.md
      - reference/jobs.md
      - reference/torch.md
      - reference/transformers.md
      - reference/ray.md
      - reference/tensorflow.md
      - reference/command-line.md
      - reference/formats.md
  - About:
      - limits.md
      - performance.md
      - architecture.md
      - development.md
