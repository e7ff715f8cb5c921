package main

import (
	"bytes"
	"context"
	"os"
	"os/signal"
	"runtime/debug"
	"syscall"
	"time"

	"github.com/rs/zerolog"

	"github.com/batchfit/batchfit/proxy"
)

type serveCommand struct{ settings }

func (*serveCommand) Help() string {
	return `Most setups need only --brokers, and at most the other flags of the first group.

Examples:

  batchfit serve --brokers kafka-1:9092,kafka-2:9092
  batchfit serve --brokers kafka:9092 --mode flag
  batchfit serve --brokers kafka:9092 --limit 900kB
  batchfit serve --brokers kafka:9092 --listen 0.0.0.0:19092 --advertise-host proxy.internal
  batchfit serve --brokers kafka:9092 --transparent    # after batchfit redirect
  batchfit serve --brokers kafka:9092 --state kafka://batchfit-state
  batchfit serve --config batchfit.yaml
  BATCHFIT_BROKERS=kafka:9092 batchfit serve`
}

func (*serveCommand) Run(args commandArgs) error {
	s, err := load(args)
	if err != nil {
		return usageError{err}
	}
	log, limit := s.logger(), s.containerLimit()
	s.fitTo(limit, log)
	s.limitGarbage(limit, log)
	for _, warning := range s.warnings() {
		log.Warn().Msg(warning)
	}
	stops, hangups := make(chan os.Signal, 1), make(chan os.Signal, 1)
	signal.Notify(stops, os.Interrupt, syscall.SIGTERM)
	signal.Notify(hangups, syscall.SIGHUP)
	options := proxy.Options{Log: log}
	options.DefaultState, options.NoDefaultState = s.defaultState()
	p, err := proxy.Listen(s.Config, options)
	if err != nil {
		return err
	}
	debug.FreeOSMemory() // parsing the flags leaves megabytes of garbage, which an idle sidecar would keep
	ctx, stop := context.WithCancel(context.Background())
	defer stop()
	go follow(ctx, s.File, hangups, func() { reload(p, args, limit, log) })
	go func() {
		// SIGTERM starts the grace period. Ctrl-C, or a second signal, ends it. The next ends the process.
		if <-stops == syscall.SIGTERM {
			grace, cancel := context.WithTimeout(ctx, s.Grace)
			defer cancel()
			go func() {
				p.Drain(grace)
				stop()
			}()
			<-stops
		}
		signal.Reset(os.Interrupt, syscall.SIGTERM)
		stop()
	}()
	return p.Serve(ctx)
}

func reload(p *proxy.Proxy, args []string, containerLimit int, log zerolog.Logger) {
	s, err := load(args)
	if err == nil {
		s.fitTo(containerLimit, zerolog.Nop()) // or the guards would seem to have changed
		err = p.Reload(s.Config)
	}
	if err != nil {
		log.Error().Err(err).Msg("the settings were not reloaded; the old rules stay in force")
	}
}

// follow calls changed on SIGHUP, and when a file's contents have changed and then stayed the same, so that a
// half-written one is not read. Polling also sees the swapped links by which Kubernetes updates a ConfigMap.
func follow(ctx context.Context, path string, hangups <-chan os.Signal, changed func()) {
	var ticks <-chan time.Time
	if path != "" {
		ticks = time.Tick(500 * time.Millisecond)
	}
	applied, _ := os.ReadFile(path)
	for previous := applied; ; {
		asked := false
		select {
		case <-ctx.Done():
			return
		case <-hangups:
			asked = true
		case <-ticks:
		}
		current, _ := os.ReadFile(path) // changed reports the error
		if asked || !bytes.Equal(current, applied) && bytes.Equal(current, previous) {
			applied = current
			changed()
		}
		previous = current
	}
}
