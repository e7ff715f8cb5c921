package main

import (
	"context"
	"fmt"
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
	for _, warning := range s.offloadWarnings() {
		fmt.Printf("Warning: %s.\n", warning)
	}
	folder, _ := s.defaultState() // the check tells of a missing one
	return check.Run(ctx, s.Config, folder, os.Stdout)
}
