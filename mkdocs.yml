site_name: jaxconcepts
site_description: The mathematics of training for JAX, right to second order.
strict: true

theme:
  name: material
  font: false
  features: [navigation.sections, content.code.copy]

validation:
  omitted_files: warn
  anchors: warn

markdown_extensions:
  - tables
  - pymdownx.highlight
  - pymdownx.superfences
  - pymdownx.snippets:
      check_paths: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_options: {warn_missing_types: false, returns_multiple_items: false}
            docstring_section_style: list
            filters: ["!^_"]
            members_order: __all__
            separate_signature: true
            show_if_no_docstring: true
            show_labels: false
            show_root_toc_entry: false
            show_signature_annotations: true
            show_source: false

nav:
  - Start: index.md
  - Objectives and training:
      - Losses and likelihoods: losses.md
      - Penalties and layers: regularisation.md
      - Training: training.md
      - NaN and errors: nan.md
  - Curvature:
      - Fisher matrices: fisher.md
      - Any model: any-model.md
      - Per-example gradients: gradients.md
      - Natural gradient: natural-gradient.md
  - Uncertainty:
      - Error bars: error-bars.md
      - Posteriors: posteriors.md
  - Large runs:
      - Checkpoints: checkpoints.md
      - Many devices: devices.md
  - Background:
      - Coming from optax or PyTorch: conventions.md
      - How the library is built: architecture.md
      - Experiments: experiments.md
  - Benchmarks:
      - Method: benchmarks/index.md
      - Every function: benchmarks/functions.md
      - Losses: benchmarks/losses.md
      - Training: benchmarks/training.md
      - Curvature: benchmarks/curvature.md
      - Per-example gradients: benchmarks/gradients.md
      - Optimizers: benchmarks/optimizers.md
      - Fits: benchmarks/fits.md
  - Reference:
      - reference/information.md
      - reference/losses.md
      - reference/likelihoods.md
      - reference/risk.md
      - reference/penalties.md
      - reference/layers.md
      - reference/matrices.md
      - reference/fisher.md
      - reference/gradients.md
      - reference/optim.md
      - reference/train.md
      - reference/inference.md
      - reference/upgrade.md
