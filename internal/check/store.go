package check

import (
	"context"
	"fmt"
	"io"

	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/batchfit/batchfit/config"
	"github.com/batchfit/batchfit/internal/broker"
	"github.com/batchfit/batchfit/internal/observe"
	"github.com/batchfit/batchfit/internal/offload"
	"github.com/batchfit/batchfit/internal/route"
)

// printStore fails if the proxy could not use the store. A risk is only printed.
func printStore(ctx context.Context, out io.Writer, cfg *config.Config, dialer *broker.Dialer, brokers *route.Cluster) error {
	if !cfg.Offloads() {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	result, err := offload.Check(ctx, cfg, func() ([]kgo.Opt, error) { return dialer.ServiceOptions(cfg, brokers.Foreign) })
	if err != nil {
		return err
	}
	fmt.Fprintf(out, "\nThe store %s %s.\n", result.URI, result.State)
	for _, warning := range result.Warnings {
		fmt.Fprintf(out, "Warning: %s.\n", observe.Printable(warning))
	}
	if !splitsAny(cfg) {
		fmt.Fprintln(out, "Warning: nothing is offloaded, since no mode or rule is split. Stubs are still resolved, which is all that consumers need.")
	}
	return nil
}
