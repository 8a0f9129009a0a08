project:
  output-dir: _docs

website:
  title: "hw5lib"
  site-url: "/"
  description: ""
  repo-branch: main
  repo-url: ""

format-links:
  - html
  - format: commonmark
    text: Markdown
