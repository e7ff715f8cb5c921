package main

import (
	"context"
	"os"
	"time"

	"github.com/mattn/go-isatty"
	"github.com/rs/zerolog"

	"github.com/batchfit/batchfit/config"
	"github.com/batchfit/batchfit/proxy"
)

type serveCommand struct {
	config.Config
	logFlags
}

func (*serveCommand) Help() string {
	return `Examples:

  batchfit serve --brokers kafka-1:9092,kafka-2:9092
  batchfit serve --brokers kafka:9092 --mode flag
  batchfit serve --brokers kafka:9092 --limit 900kB
  batchfit serve --brokers kafka:9092 --listen 0.0.0.0:19092 --advertise-host proxy.internal
  BATCHFIT_BROKERS=kafka:9092 batchfit serve`
}

func (c *serveCommand) Run(ctx context.Context) error {
	if err := c.Check(); err != nil {
		return usageError{err}
	}
	p, err := proxy.Listen(c.Config, proxy.Options{Log: c.logger()})
	if err != nil {
		return err
	}
	return p.Serve(ctx)
}

type logFlags struct {
	LogLevel  string `enum:"debug,info,warn,error" default:"info" placeholder:"LEVEL" help:"debug, info, warn or error (default ${default})."`
	LogFormat string `enum:"auto,text,json" default:"auto" placeholder:"FORMAT" help:"text, json, or auto: text on a terminal and JSON elsewhere (default ${default})."`
}

func (f logFlags) logger() zerolog.Logger {
	log := zerolog.New(os.Stderr)
	terminal := isatty.IsTerminal(os.Stderr.Fd())
	if f.LogFormat == "text" || f.LogFormat == "auto" && terminal {
		log = zerolog.New(zerolog.ConsoleWriter{Out: os.Stderr, TimeFormat: time.TimeOnly, NoColor: !terminal || os.Getenv("NO_COLOR") != ""})
	}
	level, _ := zerolog.ParseLevel(f.LogLevel) // one of the flag's values
	return log.Level(level).With().Timestamp().Logger()
}
