site_name: pnp-sv
strict: true
use_directory_urls: false # So that the site also opens from a folder.
validation:
  anchors: warn
  omitted_files: warn
theme:
  name: material
  font: false
  features: [navigation.sections, content.code.copy]
markdown_extensions: [pymdownx.highlight, pymdownx.superfences]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            members: false
            heading_level: 3
            show_root_heading: true
            show_source: false
            show_if_no_docstring: true
            merge_init_into_class: true
            separate_signature: true
            docstring_section_style: list
            docstring_options: { warnings: false }
nav:
  - Start: index.md
  - Tutorials:
      - Microscopist: tutorials/microscopist.md
      - Astronomer: tutorials/astronomer.md
      - Photographer or lens engineer: tutorials/photographer.md
      - Researcher: tutorials/researcher.md
  - Restoring: [files.md, napari.md, solvers.md, volumes.md, mosaics.md, fusion.md, large-frames.md]
  - Judging a result: [report.md, uncertainty.md, photometry.md]
  - Finding the blur: [microscope.md, calibration.md, charts.md, blind.md, learning.md, operators.md]
  - Research: [priors.md, denoiser.md, shivanet.md, gradients.md, harness.md, extending.md]
  - Reference: [api.md, conventions.md, results.md, architecture.md]
