# The site's settings. `make docs` builds it with Zensical.
site_name: adats-jax
site_description: Calibrated probabilities for any classifier
site_dir: build/site
use_directory_urls: false # So that the pages open from a folder, with no server.

theme:
  font: false # The site loads nothing from other hosts.
  features: [navigation.sections, navigation.footer, content.code.copy]
extra_css: [style.css]

validation: # With --strict, either fails the build.
  invalid_links: true
  invalid_link_anchors: true

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true, toc_depth: 3 }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_options: { returns_multiple_items: false }
            docstring_section_style: list
            filters: ["!^_"]
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false

nav:
  - Home: index.md
  - Guides:
      - guides/calibrate.md
      - guides/decide.md
      - guides/production.md
      - guides/spark.md
      - guides/paper.md
      - guides/add-a-method.md
  - Reference:
      - inputs.md
      - meaning.md
      - command.md
      - methods.md
      - promises.md
      - privacy.md
      - monitoring.md
      - tracking.md
      - formats.md
      - experiments.md
      - extending.md
      - cloud.md
      - results.md
  - Python API:
      - Overview: api.md
      - api/fitting.md
      - api/calibrator.md
      - api/tracker.md
      - api/evaluation.md
      - api/metrics.md
      - api/frameworks.md
      - api/extending.md
