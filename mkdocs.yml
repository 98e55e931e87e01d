site_name: qatsync
use_directory_urls: false # so that site/index.html works without a server
hooks: [docs/hooks.py]
exclude_docs: |
  /hooks.py
  __pycache__/

theme:
  name: readthedocs
  navigation_depth: 2

# With --strict, each of these fails the build.
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - toc:
      permalink: true
      slugify: !!python/object/apply:pymdownx.slugs.slugify { kwds: { case: lower } } # as GitHub

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            docstring_section_style: list
            heading_level: 3
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false

nav:
  - Home: index.md
  - install.md
  - Tutorials:
      - tutorials/vision.md
      - tutorials/language.md
      - tutorials/several-gpus.md
  - Training:
      - recipes.md
      - tuning.md
      - training.md
      - accuracy.md
      - speed.md
      - models.md
      - language.md
      - ultralytics.md
      - trainer.md
      - migration.md
  - Several devices:
      - distributed.md
      - data-parallel.md
      - five-cases.md
  - Shipping:
      - export.md
      - inference.md
      - executorch.md
      - tensorrt.md
  - Reference:
      - messages.md
      - api.md
      - formats.md
      - benchmarks.md
  - Changing qatsync:
      - design.md
      - CONTRIBUTING.md
