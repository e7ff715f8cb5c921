//go:build linux && !race

package main

import (
	"fmt"
	"os"
	"slices"
	"testing"
	"time"

	"github.com/batchfit/batchfit/internal/testkit/loadtest"
)

func median(values []float64) float64 {
	slices.Sort(values)
	return values[len(values)/2]
}

// BenchmarkLightClient compares a light client's pace through a proxy whose memory is spent with that through an idle one.
// Each iteration is one round of both. The broker is 2 ms away.
func BenchmarkLightClient(b *testing.B) {
	binary := build(b)
	for _, settings := range bothSettings(b) {
		for name, press := range map[string]func(b *testing.B, address string){
			"slow broker": func(b *testing.B, address string) { loadtest.Flood(b, address, 20, noise(loadtest.SlowTopic, 5)) },
			"dripping":    func(b *testing.B, address string) { drip(b, address, settings, 30) }, // one is cut off every 6 s
		} {
			b.Run(name+"/"+settings.Name, func(b *testing.B) {
				sink := loadtest.NewSink(b, 2*time.Millisecond)
				idle, pressed := loadtest.Start(b, binary, settings, sink.Addr()), loadtest.Start(b, binary, settings, sink.Addr())
				press(b, pressed.Address)
				pressed.WaitForPressure()
				var ratios []float64
				for b.Loop() {
					ratios = append(ratios, loadtest.Light(b, pressed.Address, "light", 200)/loadtest.Light(b, idle.Address, "light", 200))
				}
				b.ReportMetric(median(ratios), "pressed/idle")
				b.ReportMetric(float64(pressed.Peak()>>20), "peak-MiB")
			})
		}
	}
}

// BenchmarkManyProducers compares the throughput of 8 and of 100 producers of 20 MB batches, over a round trip of 40 ms.
// Each iteration is one round of both.
func BenchmarkManyProducers(b *testing.B) {
	binary, frame := build(b), noise("events", 20)
	for _, settings := range bothSettings(b) {
		b.Run(settings.Name, func(b *testing.B) {
			peak, rates := 0, map[int][]float64{}
			for b.Loop() {
				for _, producers := range []int{8, 100} {
					sink := loadtest.NewSink(b, 40*time.Millisecond)
					p := loadtest.Start(b, binary, settings, sink.Addr())
					stop := loadtest.Flood(b, p.Address, producers, frame)
					time.Sleep(2 * time.Second)
					before, start := sink.Bytes.Load(), time.Now()
					time.Sleep(6 * time.Second)
					rates[producers] = append(rates[producers], float64(sink.Bytes.Load()-before)/1e6/time.Since(start).Seconds())
					peak = max(peak, p.Peak())
					stop()
					p.Stop(os.Kill)
				}
			}
			for producers, rate := range rates {
				b.ReportMetric(median(rate), fmt.Sprint("MB/s-of-", producers))
			}
			b.ReportMetric(median(rates[100])/max(median(rates[8]), median(rates[100])), "100/best")
			b.ReportMetric(float64(peak>>20), "peak-MiB")
		})
	}
}
