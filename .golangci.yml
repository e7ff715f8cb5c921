version: "2"
run:
  build-tags: [integration]
linters:
  default: standard
  enable: [bodyclose, copyloopvar, depguard, errorlint, forbidigo, gocritic, misspell, nilerr, nolintlint, revive, unconvert, unparam, usestdlibvars]
  settings:
    depguard:
      rules:
        no-io:
          files: ["**/internal/produce/*.go", "**/internal/ledger/*.go", "**/internal/split/*.go", "**/internal/limits/*.go", "!$test"]
          deny:
            - {pkg: net, desc: the simulation must be able to run this code}
            - {pkg: os, desc: the simulation must be able to run this code}
            - {pkg: github.com/batchfit/batchfit/internal/socket, desc: the simulation must be able to run this code}
    forbidigo:
      forbid:
        - pattern: ^time\.(Now|Since|Until|Sleep|After|AfterFunc|Tick|NewTimer|NewTicker)$
          msg: no clock here; take the time as an argument
        - pattern: ^any$
          msg: use a concrete type
    errcheck:
      exclude-functions: [fmt.Fprint, fmt.Fprintf, fmt.Fprintln]
  exclusions:
    presets: [std-error-handling]
    rules:
      - {linters: [forbidigo], text: no clock here, path-except: internal/(produce|ledger|split|limits)/}
formatters:
  enable: [gofmt]
