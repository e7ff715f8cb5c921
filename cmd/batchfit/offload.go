package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"regexp"
	"time"

	"github.com/alecthomas/kong"
	"github.com/mattn/go-isatty"

	"github.com/batchfit/batchfit/internal/inventory"
)

// The commands' own flags have no variables: one that was meant for another command could make prune delete more.
type offloadCommands struct {
	List  offloadListCommand  `cmd:"" help:"List the stubs of a topic."`
	Get   offloadGetCommand   `cmd:"" help:"Write out the value of an offloaded record."`
	Prune offloadPruneCommand `cmd:"" help:"Delete the objects that no retained stub names."`
}

// hideUnusedSettings keeps out of the offload commands' help what they accept only so that serve's settings can be given.
func hideUnusedSettings(parser *kong.Kong) error {
	used := regexp.MustCompile(`^(config|brokers|offload|offload-max|broker-tls.*|(service-)?sasl-.*)$`)
	for _, command := range parser.Model.Leaves(false) {
		for _, flag := range command.Flags {
			if command.Parent.Name == "offload" && flag.Tag.Group != commandGroup && !used.MatchString(flag.Name) {
				flag.Hidden = true
			}
		}
	}
	return nil
}

// withInventory loads the settings of an offload command, which has arguments of its own.
func withInventory(args commandArgs, own kong.Plugins, needsStore bool, do func(*inventory.Inventory) error) error {
	s, err := loadBeside(own, args[1:])
	if err == nil && needsStore && !s.Offloads() {
		err = errors.New("--offload: name the store, as for serve")
	}
	if err != nil {
		return usageError{err}
	}
	inv, err := inventory.Open(&s.Config, s.logger())
	if err != nil {
		return err
	}
	defer inv.Close()
	return do(inv)
}

type listArgs struct {
	Topic  string `arg:"" help:"The topic, which is read to its end."`
	Check  bool   `group:"This command:" env:"-" help:"Ask the store whether each object is there, with the right size. Exit with 1 unless all are."`
	Verify bool   `group:"This command:" env:"-" help:"As --check, but read each object and check its SHA-256."`
	JSON   bool   `group:"This command:" env:"-" help:"Print a line of JSON for each stub."`
}

func (a *listArgs) depth() inventory.Depth {
	switch {
	case a.Verify:
		return inventory.Digests
	case a.Check:
		return inventory.Sizes
	}
	return inventory.StubsOnly
}

type offloadListCommand struct {
	listArgs
	settings
}

func (c *offloadListCommand) Run(ctx context.Context, args commandArgs) error {
	const row = "%-9v  %-10v  %-20v  %10v  %-15v  %v\n"
	found, absent, lines := 0, 0, json.NewEncoder(os.Stdout)
	printEntry := func(e *inventory.Entry) error {
		found++
		if e.State != inventory.Present {
			absent++
		}
		if c.JSON {
			return lines.Encode(e)
		}
		if found == 1 {
			fmt.Printf(row, "PARTITION", "OFFSET", "TIME", "SIZE", "STATE", "OBJECT")
		}
		at, size, object := "-", "-", "-"
		if !e.Time.IsZero() {
			at = e.Time.Format(time.RFC3339)
		}
		if e.Object != "" {
			size, object = fmt.Sprint(e.Size), e.Object
		}
		if e.State == inventory.OtherStore {
			object += " in " + e.PrintableStore()
		}
		_, err := fmt.Printf(row, e.Partition, e.Offset, at, size, e.State, object)
		return err
	}
	checks := c.depth() != inventory.StubsOnly
	err := withInventory(args, kong.Plugins{new(listArgs)}, checks, func(inv *inventory.Inventory) error { return inv.List(ctx, c.Topic, c.depth(), printEntry) })
	if err == nil && found == 0 && !c.JSON {
		fmt.Println("The topic has no stubs.")
	}
	if err == nil && checks && absent > 0 {
		return fmt.Errorf("stubs whose state is not present: %d of %d", absent, found)
	}
	return err
}

type getArgs struct {
	Topic     string `arg:"" help:"The topic of the record."`
	Partition int32  `arg:"" help:"Its partition."`
	Offset    int64  `arg:"" help:"Its offset."`
	Output    string `group:"This command:" env:"-" short:"o" placeholder:"PATH" help:"Write the value to this file, not to standard output."`
}

type offloadGetCommand struct {
	getArgs
	settings
}

func (c *offloadGetCommand) Run(ctx context.Context, args commandArgs) error {
	if c.Output == "" && isatty.IsTerminal(os.Stdout.Fd()) {
		return usageError{errors.New("the value is too large for a terminal; give --output, or pipe it to a command")}
	}
	return withInventory(args, kong.Plugins{new(getArgs)}, true, func(inv *inventory.Inventory) error {
		value, err := inv.Get(ctx, c.Topic, c.Partition, c.Offset)
		if err != nil {
			return err
		} else if c.Output != "" {
			return os.WriteFile(c.Output, value, 0o600)
		}
		_, err = os.Stdout.Write(value)
		return err
	})
}
