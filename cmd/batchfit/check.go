package main

import (
	"context"
	"os"

	"github.com/batchfit/batchfit/internal/check"
)

type checkCommand struct{ settings }

func (*checkCommand) Run(ctx context.Context, args commandArgs) error {
	s, err := load(args)
	if err != nil {
		return usageError{err}
	}
	return check.Run(ctx, s.Config, os.Stdout)
}
