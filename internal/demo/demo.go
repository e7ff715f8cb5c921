// Package demo shows the problem and its fix on an embedded cluster.
package demo

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"strconv"
	"sync/atomic"
	"text/tabwriter"
	"time"

	"github.com/rs/zerolog"
	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/batchfit/batchfit/config"
	"github.com/batchfit/batchfit/internal/limits"
	"github.com/batchfit/batchfit/proxy"
)

const (
	limit = limits.DefaultBefore25

	directTopic, proxiedTopic   = "direct", "proxied"
	failedTopic, offloadedTopic = "documents-no-offload", "documents"
	store                       = "kafka://batchfit-offload"
	// These two are for the user's own client.
	ownTopic, ownTopicWithoutOffload = "demo", "demo-no-offload"
)

// Options says how to run the demo.
type Options struct {
	// Config is the proxy's settings, apart from its brokers, its offload store and its rules.
	Config config.Config
	// Keep leaves the cluster and the proxy up until the context ends. Only then is Log written to, and
	// traffic goes on so that the page has something to show.
	Keep bool
	Out  io.Writer
	Log  zerolog.Logger
}

// Run runs the demo. It fails if a record sent through the proxy is not read back.
func Run(ctx context.Context, options Options) (err error) {
	cluster, err := kfake.NewCluster(kfake.NumBrokers(1), kfake.AllowAutoTopicCreation(), kfake.DefaultNumPartitions(1),
		kfake.BrokerConfigs(map[string]string{"message.max.bytes": strconv.Itoa(limit)}))
	if err != nil {
		return fmt.Errorf("starting the embedded cluster: %w", err)
	}
	defer cluster.Close()
	// kfake enforces the broker's limit, but reports only a topic's.
	for _, topic := range append([]string{directTopic, proxiedTopic, failedTopic, offloadedTopic, ownTopic, ownTopicWithoutOffload}, liveTopics...) {
		if err := cluster.CreateTopic(topic, 1, map[string]string{"max.message.bytes": strconv.Itoa(limit)}); err != nil {
			return fmt.Errorf("creating the demo's topics: %w", err)
		}
	}
	broker := cluster.ListenAddrs()[0]
	// The cluster keeps its records in memory, so those of the traffic that goes on are acknowledged but not kept.
	cluster.ControlKey(kmsg.Produce.Int16(), discardLive(cluster))

	var logging atomic.Bool
	log := options.Log.Hook(zerolog.HookFunc(func(e *zerolog.Event, _ zerolog.Level, _ string) {
		if !logging.Load() {
			e.Discard()
		}
	}))
	options.Config.Brokers = []string{broker}
	state, noState := os.MkdirTemp("", "batchfit-demo-") // an image may have no folder for that
	defer func() { err = errors.Join(err, os.RemoveAll(state)) }()
	options.Config.Offload = store
	options.Config.Rules = []config.Rule{{Topic: "*-no-offload", Offload: new(false)}, {Topic: uploadsTopic, Offload: new(false)}}
	p, err := proxy.Listen(options.Config, proxy.Options{Log: log, DefaultState: state, NoDefaultState: noState})
	if err != nil {
		return err
	}
	serving, stop := context.WithCancel(ctx)
	served := make(chan error)
	go func() { served <- p.Serve(serving) }()
	defer func() {
		stop()
		err = errors.Join(err, <-served)
	}()

	comparing, cancel := context.WithTimeout(ctx, 2*time.Minute)
	defer cancel()
	if err := compare(comparing, options.Out, broker, p.Addr()); err != nil {
		return err
	}
	if err := compareOffload(comparing, options.Out, broker, p.Addr()); err != nil || !options.Keep {
		return err
	}
	fmt.Fprintf(options.Out, "\nStill running; Ctrl-C stops it. Produce to the topic %q, or to %q, where a record over the limit fails:\n", ownTopic, ownTopicWithoutOffload)
	fmt.Fprintf(options.Out, "  through batchfit  %s\n  directly          %s\n  live page         http://%s/\n", p.Addr(), broker, p.AdminAddr())
	logging.Store(true)
	return keepBusy(ctx, p.Addr())
}

func compare(ctx context.Context, out io.Writer, broker, proxyAddress string) error {
	values := traffic()
	total, largest := 0, 0
	for _, value := range values {
		total, largest = total+len(value), max(largest, len(value))
	}
	fmt.Fprintf(out, "A producer with 5 MB batches sends %d records, of %.1f KB on average and %.1f KB at most,\n",
		len(values), float64(total)/float64(len(values))/1000, float64(largest)/1000)
	fmt.Fprintf(out, "to an embedded cluster whose limit is %d bytes.\n\n", limit)

	before, err := try(ctx, broker, broker, directTopic, values)
	if err != nil {
		return fmt.Errorf("producing directly: %w", err)
	}
	after, err := try(ctx, proxyAddress, broker, proxiedTopic, values)
	if err != nil {
		return fmt.Errorf("producing through the proxy: %w", err)
	}

	err = writeTable(out, "direct", "through batchfit", []row{
		{"records acknowledged", before.acknowledged, after.acknowledged},
		{"rejected as too large", before.tooLarge, after.tooLarge},
		{"read back, in order", before.readBack, after.readBack},
		{"batches stored", before.batches, after.batches},
	})
	if err == nil && after.readBack != len(values) {
		err = fmt.Errorf("only %d of the %d records sent through the proxy were read back", after.readBack, len(values))
	}
	return err
}

type row struct {
	name          string
	before, after int
}

func writeTable(out io.Writer, before, after string, rows []row) error {
	table := tabwriter.NewWriter(out, 0, 0, 3, ' ', 0)
	fmt.Fprintf(table, "\t%s\t%s\n", before, after)
	for _, r := range rows {
		fmt.Fprintf(table, "%s\t%d\t%d\n", r.name, r.before, r.after)
	}
	return table.Flush()
}
