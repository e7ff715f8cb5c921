package main

import (
	"cmp"
	"context"
	"os"

	"github.com/batchfit/batchfit/config"
	"github.com/batchfit/batchfit/internal/demo"
)

type demoCommand struct {
	Keep   bool   `help:"Stay up afterwards, so that you can point your own client at the proxy."`
	Listen string `placeholder:"HOST:PORT" help:"The proxy's bootstrap address (default 127.0.0.1:19092 with --keep, else a free port)."`
	Admin  string `placeholder:"HOST:PORT" help:"The proxy's admin address (default 127.0.0.1:19090 with --keep, else a free port)."`
	logFlags
}

func (c *demoCommand) Run(ctx context.Context) error {
	cfg := config.Default()
	if !c.Keep {
		cfg.Listen, cfg.Admin = "127.0.0.1:0", "127.0.0.1:0"
	}
	cfg.Listen, cfg.Admin = cmp.Or(c.Listen, cfg.Listen), cmp.Or(c.Admin, cfg.Admin)
	err := demo.Run(ctx, demo.Options{Config: cfg, Keep: c.Keep, Out: os.Stdout, Log: c.logger()})
	if ctx.Err() != nil {
		err = nil // stopped by the user
	}
	return err
}
