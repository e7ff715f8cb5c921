package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"

	"github.com/batchfit/batchfit/internal/diagnosis"
)

// errFindings has an exit code of its own, so that a pipeline can tell findings from a failure to look.
var errFindings = errors.New("the report has findings")

// reportFlags are shared by the commands that print a report.
type reportFlags struct {
	JSON           bool `help:"Print JSON, as /api/v1/report gives it."`
	FailOnFindings bool `help:"Exit with 3 if there is any finding."`
}

func (f reportFlags) print(report *diagnosis.Report) (err error) {
	if f.JSON {
		out := json.NewEncoder(os.Stdout)
		out.SetIndent("", "  ")
		err = out.Encode(report)
	} else {
		err = report.WriteText(os.Stdout)
	}
	if err == nil && f.FailOnFindings && len(report.Findings) > 0 {
		return errFindings
	}
	return err
}

type reportCommand struct {
	adminFlag
	reportFlags
}

func (c *reportCommand) Run(ctx context.Context) error {
	body, err := c.get(ctx, "/api/v1/report")
	if err != nil {
		return err
	}
	defer body.Close()
	var report diagnosis.Report
	if err := json.NewDecoder(body).Decode(&report); err != nil {
		return fmt.Errorf("%s did not respond with a report; is it batchfit's admin address? (%w)", c.Admin, err)
	}
	return c.print(&report)
}
