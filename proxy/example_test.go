package proxy_test

import (
	"context"
	"fmt"
	"log"

	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/batchfit/batchfit/config"
	"github.com/batchfit/batchfit/proxy"
)

// A program can run the proxy in its own process, and point its client at it.
func Example() {
	cluster := kfake.MustCluster(kfake.SeedTopics(1, "events")) // stands in for real brokers
	defer cluster.Close()

	cfg := config.Default()
	cfg.Brokers, cfg.Listen, cfg.Admin = cluster.ListenAddrs(), "127.0.0.1:0", "127.0.0.1:0"
	p, err := proxy.Listen(cfg, proxy.Options{})
	if err != nil {
		log.Print(err)
		return
	}
	ctx, stop := context.WithCancel(context.Background())
	served := make(chan error)
	go func() { served <- p.Serve(ctx) }()

	client, err := kgo.NewClient(kgo.SeedBrokers(p.Addr()), kgo.ProducerBatchMaxBytes(5<<20), kgo.ProducerBatchCompression(kgo.NoCompression()))
	if err == nil {
		records := make([]*kgo.Record, 3000)
		for i := range records {
			records[i] = &kgo.Record{Topic: "events", Value: make([]byte, 1000)}
		}
		err = client.ProduceSync(ctx, records...).FirstErr()
		client.Close()
	}
	stop()
	fmt.Println(err, <-served)
	// Output: <nil> <nil>
}
