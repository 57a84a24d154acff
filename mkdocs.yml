site_name: aiocomm
site_description: Awaitable messages and collectives for asyncio
site_dir: build/site
strict: true
# Links then name files, so the pages can be opened without a web server.
use_directory_urls: false
exclude_docs: |
  *.py
  __pycache__/

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false  # The theme would fetch its fonts from another site.
  features:
    - content.code.copy
    - navigation.footer
    - navigation.sections
    - navigation.tabs
    - search.highlight
    - toc.follow
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate

markdown_extensions:
  - admonition
  - pymdownx.details
  - pymdownx.highlight
  - pymdownx.superfences:
      custom_fences:
        - name: mermaid
          class: mermaid
          format: !!python/name:pymdownx.superfences.fence_code_format
  - toc:
      permalink: true

plugins:
  - search:
      # Splitting at dots lets "recv_into" find "aiocomm.Endpoint.recv_into".
      separator: '[\s\-,:!=\[\]()"`/.]+'
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            # Nothing is imported, so the compiled methods are read from aiocomm/_fast.pyi.
            allow_inspection: false
            docstring_style: google
            docstring_options:
              warn_missing_types: false  # An overloaded method has no single type to show.
            docstring_section_style: list
            extensions: [docs/griffe_overloads.py]
            filters: ["!^_"]
            inherited_members: true
            members_order: alphabetical
            merge_init_into_class: true
            separate_signature: true
            show_if_no_docstring: true
            show_overloads: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
            signature_crossrefs: true

watch:
  - aiocomm

nav:
  - Home: index.md
  - Tutorial:
      - tutorial/install.md
      - tutorial/messages.md
      - tutorial/calls.md
      - tutorial/collectives.md
      - tutorial/failures.md
  - How-to:
      - how-to/recipes.md
      - how-to/pools.md
      - how-to/launcher.md
      - how-to/healing.md
      - how-to/hangs.md
      - how-to/clusters.md
      - how-to/fabrics.md
      - how-to/security.md
      - how-to/torch.md
      - how-to/dask.md
      - how-to/gpu.md
      - how-to/federated.md
      - how-to/paramserver.md
      - how-to/testing.md
      - how-to/add-a-transport.md
      - how-to/migrating.md
  - Reference:
      - Overview: reference.md
      - Topics:
          - reference/messages.md
          - reference/calls.md
          - reference/streams.md
          - reference/pools.md
          - reference/collectives.md
          - reference/shared-arrays.md
          - reference/remote-memory.md
          - reference/options.md
          - reference/transports.md
          - reference/limits.md
          - performance.md
          - simulated.md
      - API:
          - reference/api/worker.md
          - reference/api/endpoint.md
          - reference/api/streams.md
          - reference/api/pools.md
          - reference/api/communicator.md
          - reference/api/shared-arrays.md
          - reference/api/errors.md
          - reference/api/federated.md
          - reference/api/paramserver.md
          - reference/api/integrations.md
          - reference/api/testing.md
          - reference/api/transports.md
  - Internals:
      - design.md
      - internals/protocol.md
      - internals/federated.md
      - internals/services.md
      - internals/contributing.md
