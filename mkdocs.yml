# `make docs` builds the site. docs/site/pages.py supplies its pages and its navigation.
site_name: runnext
site_dir: build/site
use_directory_urls: false  # so that the pages also open straight from the disk
hooks: [docs/site/pages.py]

theme:
  name: readthedocs
  highlightjs: false  # it comes from the network, so Pygments does that work during the build
  navigation_depth: 2
extra_css: [site/style.css]

markdown_extensions:
  - attr_list
  - pymdownx.highlight: {noclasses: true}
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
