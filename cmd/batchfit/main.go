// Command batchfit is a Kafka proxy that measures each record batch, and splits, flags or rejects those that the
// broker would reject for their size.
package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"strings"
	"syscall"

	"github.com/alecthomas/kong"
)

const (
	exitFailure  = 1
	exitUsage    = 2
	exitFindings = 3
)

const description = `A Kafka proxy that splits, flags or rejects record batches that are too large for their topic.

Examples:

  batchfit demo                            see the problem and the fix, with no cluster
  batchfit serve --brokers kafka:9092      then point the producer at 127.0.0.1:19092
  batchfit report                          what is wrong, and how to fix it
  batchfit inspect producer.pcap           the same from a packet capture`

type commands struct {
	Serve    serveCommand    `cmd:"" help:"Run the proxy."`
	Report   reportCommand   `cmd:"" help:"Ask a running proxy what is wrong, and how to fix it."`
	Tail     tailCommand     `cmd:"" help:"Print a line for each batch that passes a running proxy."`
	Inspect  inspectCommand  `cmd:"" help:"Give the same report from a packet capture, with no proxy."`
	Check    checkCommand    `cmd:"" help:"Check the settings, then try the cluster and list its brokers and limits."`
	Offload  offloadCommands `cmd:"" help:"List the stubs of a topic, write an offloaded record out, or delete objects that no stub names."`
	Redirect redirectCommand `cmd:"" help:"Send this host's Kafka connections to serve --transparent, so that no application changes. Linux only."`
	Health   healthCommand   `cmd:"" help:"Ask a running proxy whether it is alive, for a container's health check."`
	Demo     demoCommand     `cmd:"" help:"Send oversized batches to an embedded cluster, directly and through the proxy."`
	Version  versionCommand  `cmd:"" help:"Print the version."`
}

// commandArgs are the arguments after the command's name.
type commandArgs []string

// usageError is a mistake in the flags, as opposed to a failure while running.
type usageError struct{ error }

func main() { os.Exit(run(os.Args[1:])) }

func run(args []string) int {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	context.AfterFunc(ctx, stop) // a second signal ends the process at once

	dropEmptyVariables()
	switch {
	case len(args) == 0:
		args = []string{"--help"}
	case args[0] == "help":
		args = append(args[1:], "--help")
	case args[0] == "--version":
		args = []string{"version"}
	}
	parser := kong.Must(new(commands), kong.Name("batchfit"), kong.Description(description),
		kong.DefaultEnvars("BATCHFIT"), kong.BindFor(ctx), kong.Bind(commandArgs(args[1:])), kong.PostBuild(hideUnusedSettings))
	command, err := parser.Parse(args)
	if err != nil {
		err = usageError{err}
	} else {
		err = command.Run()
	}
	return report(err)
}

// dropEmptyVariables makes an empty BATCHFIT_ variable mean the default, as templates leave them so.
func dropEmptyVariables() {
	for _, variable := range os.Environ() {
		if name, value, _ := strings.Cut(variable, "="); strings.HasPrefix(name, "BATCHFIT_") && strings.TrimSpace(value) == "" {
			_ = os.Unsetenv(name)
		}
	}
}

func report(err error) (exitCode int) {
	if err == nil {
		return 0
	}
	if errors.Is(err, errFindings) {
		return exitFindings
	}
	for line := range strings.Lines(err.Error()) {
		fmt.Fprintln(os.Stderr, "batchfit:", strings.TrimSpace(line))
	}
	if _, ok := errors.AsType[usageError](err); ok {
		fmt.Fprintln(os.Stderr, `Run "batchfit --help" for the commands, or "batchfit COMMAND --help" for a command's flags.`)
		return exitUsage
	}
	return exitFailure
}
