site_name: composable_ssm
theme: readthedocs
exclude_docs: figures.py
nav:
  - Start here: index.md
  - Guides:
      - guides/forecast.md
      - guides/hierarchy.md
      - guides/promotions.md
      - guides/sensors.md
      - guides/live.md
      - guides/intervention.md
      - guides/subjects.md
      - guides/pieces.md
  - gallery.md
  - glossary.md
  - Reference:
      - algebra.md
      - leaves.md
      - data.md
      - covariates.md
      - checking.md
      - panels.md
      - engines.md
      - support.md
      - files.md
      - systems.md
      - neural.md
      - migrating.md
      - limits.md
      - benchmarks.md
      - api.md
  - architecture.md
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_style: numpy
            docstring_options: { warnings: false }
            show_root_heading: true
            show_source: false
            show_bases: false
            filters: ["!^_"]
