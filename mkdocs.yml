# `./run docs` builds this site. docs/hooks.py adds the README, the examples and the API pages.
site_name: parallel-state
strict: true
use_directory_urls: false # so that the site works from a folder, with no server
exclude_docs: |
  hooks.py
  __pycache__
hooks: [docs/hooks.py]
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: readthedocs
  highlightjs: false # which it would fetch from the web

markdown_extensions:
  - pymdownx.highlight: {noclasses: true}
  - pymdownx.superfences

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            extensions: [docs/hooks.py:ExamplesAsCode]
            inherited_members: true
            members_order: alphabetical
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            docstring_section_style: list
            # One entry may describe several arguments. tests/architecture checks that all have one.
            docstring_options: {warn_unknown_params: false, warn_missing_types: false}

nav:
  - index.md
  - Manual:
      - tutorial.md
      - layouts.md
      - layers.md
      - your-own-model.md
      - fp8.md
      - training.md
      - checkpoints.md
      - cluster.md
      - debugging.md
      - migration.md
  - Reference:
      - API: [api/parallel_state.md, api/fp8.md, api/layers.md]
      - command.md
      - checkpoint-format.md
      - benchmarks.md
      - limits.md
      - architecture.md
  - Project: [CHANGELOG.md, CONTRIBUTING.md]
not_in_nav: |
  /source/
