package main

import (
	"context"
	"os"

	"github.com/rs/zerolog"

	"github.com/batchfit/batchfit/internal/check"
)

type checkCommand struct{ settings }

func (*checkCommand) Run(ctx context.Context, args commandArgs) error {
	s, err := load(args)
	if err != nil {
		return usageError{err}
	}
	s.printFit(s.containerLimit(), os.Stdout)
	return check.Run(ctx, s.Config, s.defaultState(zerolog.Nop()), os.Stdout)
}
