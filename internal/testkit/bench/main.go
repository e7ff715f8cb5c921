// Command bench measures what batchfit costs against HAProxy in TCP mode, which parses nothing. It needs Linux and
// haproxy, and is run from the module's root:
//
//	go run ./internal/testkit/bench
package main

import (
	"flag"
	"fmt"
	"log"
	"os"
	"regexp"
	"slices"
	"time"
)

var (
	rounds       = flag.Int("rounds", 5, "rounds for each work and path; the figures are their medians")
	roundTime    = flag.Duration("time", time.Second, "the length of a round")
	only         = flag.String("only", "", "run only the works whose names match this regular expression")
	product      = flag.String("batchfit", "", "a batchfit binary to measure, in place of building one")
	other        = flag.String("against", "", "another batchfit binary, such as the last release, to measure in the same rounds")
	journalTopic = flag.Bool("journal-topic", false, "also measure batchfit with its journal in a topic of the benchmark's broker")
)

func main() {
	log.SetFlags(0)
	flag.Parse()
	if err := run(); err != nil {
		log.Fatal(err)
	}
}

func run() error {
	wanted, err := regexp.Compile(*only)
	if err != nil {
		return err
	}
	dir, err := os.MkdirTemp("", "batchfit-bench")
	if err != nil {
		return err
	}
	defer os.RemoveAll(dir)
	if *product == "" {
		if err := buildProduct(dir); err != nil {
			return err
		}
	}
	withTLS, err := newSecurity(dir)
	if err != nil {
		return err
	}
	pathsByTLS := map[bool]paths{}
	for _, s := range []security{{}, withTLS} {
		if pathsByTLS[s.client != nil], err = makePaths(dir, s); err != nil {
			return err
		}
	}

	fmt.Println("| Work | Path | CPU a request | Over baseline | Requests/s | MB/s | Median | p99 | Peak memory |\n|---|---|---|---|---|---|---|---|---|")
	for _, w := range works() {
		if wanted.MatchString(w.name) {
			if err := compare(w, pathsByTLS[w.tls]); err != nil {
				return fmt.Errorf("%s: %w", w.name, err)
			}
		}
	}
	if wanted.MatchString("idle") {
		return measureIdle(pathsByTLS[false].defaultBatchfit())
	}
	return nil
}

// compare runs a work over every path in interleaved rounds, so that changes in the machine's speed affect all alike.
func compare(w work, all paths) error {
	requests, baseline := w.prepare()
	paths, producers := all.batchfits, map[*path]*producer{}
	if baseline == nil {
		paths = slices.Concat(all.references, paths)
	}
	if w.offload {
		paths = slices.Concat(paths, []*path{all.offloading})
	}
	for _, p := range paths {
		if err := p.start(); err != nil {
			return err
		}
		defer p.stop()
		producers[p] = newProducer(requests)
		if _, err := replay(p, producers[p], w.inFlight, *roundTime/4); err != nil { // warms it up
			return fmt.Errorf("%s: %w", p.name, err)
		}
	}
	results := map[*path][]result{}
	var baselines []result
	for range *rounds {
		for _, p := range paths {
			r, err := replay(p, producers[p], w.inFlight, *roundTime)
			if err != nil {
				return fmt.Errorf("%s: %w", p.name, err)
			}
			results[p] = append(results[p], r)
		}
		if baseline != nil {
			baselines = append(baselines, result{cpu: cpuOf(baseline, *roundTime)})
		}
	}

	cpu := func(r result) float64 { return r.cpu }
	if baseline == nil {
		baselines = results[all.haproxy()]
	} else {
		fmt.Printf("| %s | one decompress and one compress | %.0f µs | 1.00 | | | | | |\n", w.name, median(baselines, cpu))
	}
	for _, p := range paths {
		rs, cost, memory := results[p], " | ", ""
		if p.process != nil {
			for i := range rs {
				rs[i].ratio = rs[i].cpu / baselines[i].cpu
			}
			cost = fmt.Sprintf("%.1f µs | %.2f", median(rs, cpu), median(rs, func(r result) float64 { return r.ratio }))
			memory = fmt.Sprintf("%.0f MiB", p.memory("VmHWM")/(1<<20))
		}
		fmt.Printf("| %s | %s | %s | %.0f | %.0f | %.0f µs | %.0f µs | %s |\n", w.name, p.name, cost,
			median(rs, func(r result) float64 { return r.rate }), median(rs, func(r result) float64 { return r.megabytes }),
			median(rs, func(r result) float64 { return r.median }), median(rs, func(r result) float64 { return r.p99 }), memory)
	}
	if w.offload {
		on, off := results[all.offloading], results[all.defaultBatchfit()]
		for i := range on {
			on[i].ratio = on[i].cpu / off[i].cpu
		}
		fmt.Printf("| %s | offload on, over off | | %.2f | | | | | |\n", w.name, median(on, func(r result) float64 { return r.ratio }))
	}
	return nil
}

func median(results []result, of func(result) float64) float64 {
	values := make([]float64, len(results))
	for i, r := range results {
		values[i] = of(r)
	}
	slices.Sort(values)
	return values[len(values)/2]
}

func measureIdle(p *path) error {
	const connections = 5000
	if err := p.start(); err != nil {
		return err
	}
	defer p.stop()
	time.Sleep(2 * time.Second)
	idle, mapped := p.memory("VmRSS"), p.memory("RssFile")
	from := newProducer(produceRequests(1, 1, 16_000))
	for range connections {
		c, err := p.dial(512)
		if err != nil {
			return err
		}
		defer c.Close()
		if err := from.roundTrip(c); err != nil {
			return err
		}
	}
	time.Sleep(2 * time.Second)
	fmt.Printf("\nIdle: %.1f MiB, of which %.1f MiB are pages of the binary. Each of %d idle connections that have produced: %.1f KiB.\n",
		idle/(1<<20), mapped/(1<<20), connections, (p.memory("VmRSS")-idle)/connections/(1<<10))
	return nil
}
