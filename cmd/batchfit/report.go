package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/url"
	"os"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/batchfit/batchfit/internal/admin"
	"github.com/batchfit/batchfit/internal/diagnosis"
)

// errFindings has an exit code of its own, so that a pipeline can tell findings from a failure to look.
var errFindings = errors.New("the report has findings")

// reportFlags are shared by the commands that print a report.
type reportFlags struct {
	JSON           bool `help:"Print JSON, as /api/v1/report gives it."`
	FailOnFindings bool `help:"Exit with 3 if there is a finding about traffic, ended or not, or the proxy has an error now."`
}

func (f reportFlags) print(report *diagnosis.Report) (err error) {
	if f.JSON {
		out := json.NewEncoder(os.Stdout)
		out.SetIndent("", "  ")
		err = out.Encode(report)
	} else {
		err = report.WriteText(os.Stdout)
	}
	if err == nil && f.FailOnFindings && slices.ContainsFunc(report.Findings, func(f diagnosis.Finding) bool { return f.FailsCheck() }) {
		return errFindings
	}
	return err
}

type reportCommand struct {
	Admin []string `placeholder:"HOST:PORT" default:"127.0.0.1:19090" help:"The proxy's admin address (default ${default}), or those of its replicas, whose reports are merged."`
	Since string   `placeholder:"DURATION|TIME" help:"Cover only what came after this, such as 15m, 7d or 2006-01-02T15:04:05Z."`
	reportFlags
}

func (c *reportCommand) Run(ctx context.Context) error {
	if _, err := admin.ParseSince(c.Since, time.Now()); err != nil {
		return usageError{fmt.Errorf("--since: %w", err)}
	}
	addresses := strings.Fields(strings.Join(c.Admin, " "))
	if len(addresses) == 0 {
		return usageError{errors.New("--admin: give at least one HOST:PORT")}
	}
	replicas, failures := make([]diagnosis.Replica, len(addresses)), make([]error, len(addresses))
	var asking sync.WaitGroup
	for i, address := range addresses {
		replicas[i].Admin = address
		asking.Go(func() { failures[i] = c.ask(ctx, &replicas[i]) })
	}
	asking.Wait()
	if err := errors.Join(failures...); err != nil { // the report of the others would pass for the whole
		return err
	}
	report := diagnosis.Merge(replicas)
	return c.print(&report)
}

func (c *reportCommand) ask(ctx context.Context, replica *diagnosis.Replica) error {
	ctx, cancel := context.WithTimeout(ctx, time.Minute)
	defer cancel()
	path := "/api/v1/report"
	if c.Since != "" {
		path += "?since=" + url.QueryEscape(c.Since)
	}
	body, err := adminFlag{replica.Admin}.get(ctx, path)
	if err != nil {
		return err
	}
	defer body.Close()
	if err = json.NewDecoder(body).Decode(&replica.Report); err == nil && replica.Findings == nil {
		err = errors.New("it has no list of findings")
	}
	if err != nil {
		return fmt.Errorf("%s did not respond with a report; is it batchfit's admin address? (%w)", replica.Admin, err)
	}
	if c.Since != "" && replica.Since.IsZero() {
		return fmt.Errorf("the batchfit at %s is too old for --since", replica.Admin)
	}
	replica.Upgrade()
	return nil
}
