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
  - Start: [tutorial.md, concepts.md, migration.md, integrations.md]
  - Build a model: [your-own-model.md, layers.md, attention.md, experts.md, your-own-layer.md, fp8.md]
  - Train it: [training.md, optimizers.md, checkpoints.md, resharding.md]
  - Trust it: [reproducibility.md, verify.md, audit.md, dry-run.md]
  - Run it: [launching.md, clusters.md, hangs.md, diagnosis.md, errors.md]
  - Look up: [backends.md, kernels.md, benchmarks.md, limits.md]
  - API: [api/parallel_state.md, api/fp8.md, api/layers.md]
  - Work on it: [CONTRIBUTING.md, architecture.md]
not_in_nav: |
  /source/
