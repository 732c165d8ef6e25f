# mkdocs build --strict, or mkdocs serve. It needs the extra "docs", and imports nothing of the package.
site_name: megasamplers
site_dir: build/site
use_directory_urls: false
theme: {name: readthedocs, highlightjs: false}
hooks: [scripts/docs_hooks.py]
validation:
  anchors: warn
  unrecognized_links: warn
markdown_extensions:
  - pymdownx.highlight: {noclasses: true}
  - pymdownx.superfences
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            allow_inspection: false
            extensions: ["scripts/docs_hooks.py:Docstrings"]
            filters: ["!^_", "!^(state_version|in_tokens|extent|places|row_from|size_of|stretches|text_of|as_saved|is_weighted|listing|lists_folders|megatron_cache|use_rows_as_saved|read_ahead|remote_row_length)$"]
            members_order: source
            merge_init_into_class: true
            heading_level: 3
            show_root_heading: true
            show_bases: false
            show_source: false
            separate_signature: true
            docstring_section_style: list
nav:
  - index.md
  - tutorial.md
  - Your trainer: [megatron.md, torchtitan.md, transformers.md, lightning.md, nemo.md, accelerate.md, distributed.md]
  - Your data: [tokenize.md, corpus.md, shards.md, buckets.md, formats.md, packing.md, token-budget.md, dispatch.md, synthetic-data.md]
  - Your run: [rehearse.md, longer-context.md, takeover.md, loss-spike.md]
  - Your old code: [migration.md, fairseq.md]
  - Concepts: [resuming.md, orders.md]
  - Reference: [config.md, commands.md, api.md, state-format.md, tested.md, benchmarks.md, architecture.md]
