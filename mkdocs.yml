site_name: Lazuli
site_description: A lazy-tensor device and torch.compile backend for PyTorch
site_dir: build/site
strict: true
use_directory_urls: false
validation: {omitted_files: warn, absolute_links: warn, unrecognized_links: warn, anchors: warn}
not_in_nav: source/
hooks: [scripts/site_pages.py]

theme:
  name: readthedocs
  highlightjs: false
extra_css: [site.css]
markdown_extensions: [tables, pymdownx.highlight: {noclasses: true}, pymdownx.superfences]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            preload_modules: [_lazuli, lazuli_compile]
            allow_inspection: false
            heading_level: 2
            separate_signature: true
            show_root_heading: true
            show_signature_annotations: true
            show_source: false

nav:
  - Overview: index.md
  - Installing: installing.md
  - Tutorial: tutorial.md
  - Guides:
      - generation.md
      - serving.md
      - quantization.md
      - deployment.md
      - libraries.md
      - distributed.md
      - xla.md
      - sharding.md
      - migrating.md
      - debugging.md
  - Reference:
      - api.md
      - reference.md
      - differences.md
      - operators.md
      - performance.md
      - Changelog: CHANGELOG.md
  - Development:
      - Contributing: CONTRIBUTING.md
      - architecture.md
