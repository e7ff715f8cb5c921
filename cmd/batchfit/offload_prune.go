package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"slices"
	"text/tabwriter"
	"time"

	"github.com/alecthomas/kong"
	"github.com/dustin/go-humanize"

	"github.com/batchfit/batchfit/internal/inventory"
	"github.com/batchfit/batchfit/internal/observe"
)

type pruneArgs struct {
	Topics         []string `arg:"" optional:"" name:"topic" help:"Look only at the objects of these topics. By default, at all of the cluster's."`
	DryRun         bool     `group:"This command:" env:"-" help:"Say what would be deleted, and delete nothing."`
	MinAge         age      `group:"This command:" env:"-" placeholder:"DURATION" default:"24h" help:"Spare objects that are younger, such as 36h or 7d (default ${default}). Less needs --writers-stopped."`
	WritersStopped bool     `group:"This command:" env:"-" help:"Confirm that no proxy is offloading now. An object is written before its stub, so a low --min-age could delete it."`
	DeletedTopics  bool     `group:"This command:" env:"-" help:"Also delete the objects of topics that the brokers say are deleted."`
	AssumeDeleted  []string `group:"This command:" env:"-" placeholder:"TOPIC-ID" help:"Also delete the objects of these topics, if prune shows them as deleted or unknown."`
	ReadAllTopics  bool     `group:"This command:" env:"-" help:"Also spare objects whose stubs were copied to other topics, by reading every topic that this account may describe."`
	JSON           bool     `group:"This command:" env:"-" help:"Print JSON."`
}

type offloadPruneCommand struct {
	pruneArgs
	settings
}

func (c *offloadPruneCommand) Run(ctx context.Context, args commandArgs) error {
	switch {
	case c.MinAge < 0:
		return usageError{errors.New("--min-age: must not be negative")}
	case time.Duration(c.MinAge) < inventory.SafeAge && !c.WritersStopped:
		return usageError{errors.New("--min-age: under 24h, prune could delete an object whose stub is on its way; stop the producers, and add --writers-stopped")}
	case len(c.Topics) > 0 && (c.DeletedTopics || len(c.AssumeDeleted) > 0):
		return usageError{errors.New("name either topics that exist, or deleted ones with --deleted-topics or --assume-deleted")}
	}
	return withInventory(args, kong.Plugins{new(pruneArgs)}, true, func(inv *inventory.Inventory) error {
		topics, err := inv.Prune(ctx, inventory.PruneOptions{
			Topics: c.Topics, MinAge: time.Duration(c.MinAge), DryRun: c.DryRun, DeletedTopics: c.DeletedTopics, AssumeDeleted: c.AssumeDeleted, ReadAllTopics: c.ReadAllTopics,
		})
		if err != nil {
			return err
		}
		if len(topics) == 0 && len(c.Topics) == 0 {
			fmt.Fprintf(os.Stderr, "Warning: %s has no objects of this cluster. If it should, check --brokers and --offload, with any S3 prefix; "+
				"\"batchfit offload list TOPIC\" shows whether stubs name another store.\n", inv.StoreURI())
		}
		if !c.JSON {
			return c.print(topics)
		}
		out := json.NewEncoder(os.Stdout)
		out.SetIndent("", "  ")
		return out.Encode(struct {
			DryRun bool               `json:"dry_run"`
			Topics []inventory.Pruned `json:"topics"`
		}{c.DryRun, append([]inventory.Pruned{}, topics...)})
	})
}

func (c *offloadPruneCommand) print(topics []inventory.Pruned) error {
	if len(topics) == 0 {
		_, err := fmt.Println("The store has no objects to look at.")
		return err
	}
	table := tabwriter.NewWriter(os.Stdout, 0, 0, 3, ' ', 0)
	fmt.Fprintln(table, "TOPIC\tSTATE\tOBJECTS\tNAMED\tRECENT\tSPARED\tUNUSED")
	var unused int
	var bytes int64
	for _, t := range topics {
		fmt.Fprintf(table, "%s\t%s\t%d\t%d\t%d\t%d\t%d\n", observe.Printable(t.Topic), t.State, t.Objects, t.Named, t.Recent, t.Spared, t.Unused)
		unused, bytes = unused+t.Unused, bytes+t.UnusedBytes
	}
	verb, noun := "Deleted", "objects"
	if c.DryRun {
		verb = "Would delete"
	}
	if unused == 1 {
		noun = "object"
	}
	fmt.Fprintf(table, "\n%s %d unused %s, %s.\n", verb, unused, noun, humanize.Bytes(uint64(bytes)))
	spared := func(state inventory.TopicState) bool {
		return slices.ContainsFunc(topics, func(t inventory.Pruned) bool { return t.State == state && t.Spared > 0 })
	}
	if spared(inventory.TopicDeleted) {
		fmt.Fprintln(table, "The objects of deleted topics are spared without --deleted-topics.")
	}
	if spared(inventory.TopicUnknown) {
		fmt.Fprintln(table, "The brokers cannot say whether an unknown topic is deleted, or hidden by an ACL. If you know, give --assume-deleted TOPIC-ID.")
	}
	return table.Flush()
}
