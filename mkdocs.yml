site_name: staticgraph
use_directory_urls: false
theme:
  name: readthedocs
  highlightjs: false
  navigation_depth: 2
exclude_docs: "*.py"
hooks: [docs/hooks.py]

validation:
  omitted_files: warn
  anchors: warn
  unrecognized_links: warn

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            # Many names are published by running code, so the source alone does not list them.
            force_inspection: true
            docstring_style: null
            filters: ["!^_"]
            heading_level: 2
            merge_init_into_class: true
            show_root_heading: true
            show_source: false
