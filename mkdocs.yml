# `make docs` builds the site. docs/site/pages.py supplies its pages and its navigation.
site_name: runnext
site_dir: build/site
use_directory_urls: false  # so that the pages also open straight from the disk
hooks: [docs/site/pages.py]

theme:
  name: material
  font: false  # the default fonts come from the network
  features: [content.code.copy, navigation.footer, navigation.sections]

markdown_extensions:
  - attr_list
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      # The anchors that GitHub makes, so that one link works in both places.
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
