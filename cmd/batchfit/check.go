package main

import (
	"context"
	"fmt"
	"net"
	"os"
	"slices"
	"time"

	"github.com/batchfit/batchfit/internal/check"
	"github.com/batchfit/batchfit/internal/diagnosis"
	"github.com/batchfit/batchfit/internal/observe"
)

type checkCommand struct{ settings }

func (*checkCommand) Run(ctx context.Context, args commandArgs) error {
	s, err := load(args)
	if err != nil {
		return usageError{err}
	}
	s.printFit(s.containerLimit(), os.Stdout)
	for _, warning := range s.warnings() {
		fmt.Printf("Warning: %s.\n", warning)
	}
	folder, _ := s.defaultState() // the check tells of a missing one
	err = check.Run(ctx, s.Config, folder, os.Stdout)
	s.printRunningProxy(ctx)
	return err
}

// printRunningProxy adds what only a proxy with clients can know of the network, if one runs with this --admin and --listen.
func (s *settings) printRunningProxy(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, 3*time.Second)
	defer cancel()
	replica := diagnosis.Replica{Admin: s.Admin}
	if new(reportCommand).ask(ctx, &replica) != nil {
		return
	}
	_, port, _ := net.SplitHostPort(s.Listen)
	if !slices.ContainsFunc(replica.Proxies, func(p diagnosis.Proxy) bool {
		_, running, _ := net.SplitHostPort(p.Bootstrap)
		return running == port || port == "0"
	}) {
		return
	}
	for _, f := range replica.Findings {
		if f.IsAboutNetwork() && f.State != diagnosis.Ended {
			fmt.Printf("\nWarning from the running proxy: %s. %s %s\n", observe.Printable(f.Title), observe.Printable(f.Evidence), observe.Printable(f.Remedy))
		}
	}
}
