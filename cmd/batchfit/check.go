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
	s.printFit(s.containerLimit(), os.Stdout)
	folder, _ := s.defaultState() // the check tells of a missing one
	return check.Run(ctx, s.Config, folder, os.Stdout)
}
