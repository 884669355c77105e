site_name: Oxide
site_description: The CUDA programming model in safe Python
# The site can be read from its folder, with no server.
use_directory_urls: false
strict: true
exclude_docs: |
  api/*.py
  __pycache__/

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false # Nothing is fetched from another host.
  icon:
    logo: material/chip
  features: [content.code.copy, navigation.footer]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
      primary: deep orange
      accent: deep orange
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
      primary: deep orange
      accent: deep orange
extra_css: [manual.css]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 3

hooks: [docs/api/public_names.py, docs/api/example_pages.py]

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths:
            - packages/oxide-ir/src
            - packages/oxide-runtime/src
            - packages/oxide-codegen/src
            - packages/oxide-kernels/src
          options:
            # Types are in the signatures, and some of those are overloads.
            docstring_options: {warn_missing_types: false, warn_unknown_params: false}
            docstring_section_style: list
            docstring_style: google
            filters: ["!^_", "^__(call|getitem|iter|await)__$"]
            inherited_members: true
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_attribute_values: false
            show_bases: false
            show_if_no_docstring: true
            show_labels: false
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false

nav:
  - Home: index.md
  - A first kernel: first-kernel.md
  - From CUDA C++ and Numba: migrating.md
  - Examples:
      - Whole programs: examples.md
      - matmul-steps.md
  - The language:
      - Kernels: language.md
      - Numbers: numbers.md
      - numpy.md
      - arguments.md
      - coarsening.md
      - Tuning: tuning.md
  - Safety and debugging:
      - safety.md
      - debugging.md
      - checker.md
      - inspect.md
  - Hardware features:
      - Features and targets: hardware.md
      - groups.md
      - memory.md
      - copies.md
      - tensor-cores.md
      - arithmetic.md
      - timing.md
      - cpp.md
  - The runtime:
      - Devices, arrays and launches: runtime.md
      - streams.md
      - interop.md
      - processes.md
  - The kernel library:
      - Using the library: library.md
      - map.md
      - matmul.md
      - f32-matmul.md
      - grouped-matmul.md
      - reductions.md
      - scans.md
      - selection.md
      - topk.md
      - sorting.md
      - histograms.md
      - attention.md
      - norms.md
      - conv.md
      - random.md
      - quantization.md
  - bundles.md
  - ahead-of-time.md
  - cli.md
  - performance.md
  - alternatives.md
  - API reference:
      - api/lang.md
      - api/kernels.md
      - api/runtime.md
      - api/ir.md
  - Working on Oxide:
      - architecture.md
      - extending.md
      - contributing.md
