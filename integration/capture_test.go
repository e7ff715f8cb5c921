//go:build integration

package integration

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/batchfit/batchfit/internal/diagnosis"
	k "github.com/batchfit/batchfit/internal/testkit/kafkatest"
	"github.com/batchfit/batchfit/internal/testkit/realkafka"
)

// recording is a capture of one broker's port on loopback. Making one needs the right to capture.
type recording struct {
	t          testing.TB
	file, port string
}

func (c cluster) record(traffic func()) recording {
	dir := c.t.TempDir()
	_, port, _ := strings.Cut(c.Addr(), ":")
	r := recording{c.t, filepath.Join(dir, "capture.pcapng"), port}
	dumpcap := &realkafka.Process{Args: []string{"dumpcap", "-q", "-i", "lo", "-B", "256", "-f", "tcp port " + port, "-w", r.file}, LogFile: filepath.Join(dir, "log")}
	k.Must(c.t, dumpcap.Start())
	defer dumpcap.Stop(os.Interrupt)
	k.Eventually(c.t, "dumpcap captures, for which it needs the right", func() bool { return strings.Contains(dumpcap.Output(1000), "File:") })
	traffic()
	time.Sleep(time.Second) // the kernel hands packets over in blocks
	return r
}

func (r recording) inspect() (report diagnosis.Report) {
	out, err := realkafka.Command(batchfit(r.t)[0], "inspect", "--json", r.file).Output()
	k.Must(r.t, err)
	k.Must(r.t, json.Unmarshal(out, &report))
	return report
}

// tshark returns the batches, records and bytes in the Produce requests, as Wireshark's dissector finds them.
func (r recording) tshark() string {
	out, err := realkafka.Command("tshark", "-n", "-r", r.file, "-o", "tcp.reassemble_out_of_order:TRUE", "-d", "tcp.port=="+r.port+",kafka",
		"-Y", "kafka.request_key == 0 && tcp.dstport == "+r.port, "-T", "fields", "-e", "kafka.batch_size", "-e", "kafka.message_size").Output()
	k.Must(r.t, err)
	var batches, sums [2]int
	for line := range strings.Lines(string(out)) {
		for i, column := range strings.Split(strings.TrimSpace(line), "\t") {
			for field := range strings.SplitSeq(column, ",") {
				n, err := strconv.Atoi(field)
				k.Must(r.t, err)
				batches[i], sums[i] = batches[i]+1, sums[i]+n
			}
		}
	}
	const offsetAndLength = 12
	return fmt.Sprint(batches[0], sums[0], sums[1]+offsetAndLength*batches[1])
}

func TestCaptureOfRealClientsGivesTheirFindingsAndTsharksCounts(t *testing.T) {
	t.Parallel()
	c := shared(realkafka.Options{Version: "2.0.0", Brokers: 1})(t)
	span, logs, healthy := c.topic(), c.topic("max.message.bytes=32768"), c.topic()
	command := java(t, "1.1.1", "Produce")
	capture := c.record(func() {
		looping := startDriver(t, command, c.Addr(), span, "none", "batch.size=5000000", "linger.ms=1000", "retries=3").send(lines(0, 500, 2700)...)
		k.Eventually(t, "each record was sent eight times", func() bool { return looping.sends() > 8*500 })
		looping.kill()
		startDriver(t, []string{"kcat", "-P", "-b", c.Addr(), "-t", logs, "-X", "linger.ms=500"}).send(lines(0, 2000, 500)...).finish()
		k.Must(t, c.client(c.Addr()).ProduceSync(c.ctx(), toRecords(healthy, 0, lines(0, 300, 500))...).FirstErr())
	})
	report := capture.inspect()
	var text strings.Builder
	k.Must(t, report.WriteText(&text))
	t.Log(text.String())
	k.Equal(t, "batches, records and bytes", fmt.Sprint(report.Batches, report.Records, report.Bytes), capture.tshark())
	var found []string
	for _, f := range report.Findings {
		found = append(found, f.ClientID+" "+f.Kind+" "+f.Topic)
	}
	k.Equal(t, "findings", strings.Join(found, ", "), fmt.Sprintf("producer-1 oversized_batches %s, producer-1 retry_storm %[1]s, rdkafka oversized_batches %s", span, logs))
	k.Contains(t, report.Findings[0].Evidence, "1000012 bytes (assumed")
}

// BenchmarkInspect compares the time that inspect and tshark take over one capture of 200 MB.
func BenchmarkInspect(b *testing.B) {
	started, err := realkafka.Start(realkafka.Options{Version: "2.0.0", Brokers: 1})
	k.Must(b, err)
	defer started.Close()
	c := cluster{started, b}
	topic, client, values := c.topic(), c.client(c.Addr()), lines(0, 200, 1000)
	capture := c.record(func() {
		for range 1000 {
			k.Must(b, client.ProduceSync(c.ctx(), toRecords(topic, 0, values)...).FirstErr())
		}
	})
	batchfit(b)
	var ours, theirs time.Duration
	for b.Loop() {
		start := time.Now()
		report := capture.inspect()
		between := time.Now()
		k.Equal(b, "batches, records and bytes", fmt.Sprint(report.Batches, report.Records, report.Bytes), capture.tshark())
		ours, theirs = ours+between.Sub(start), theirs+time.Since(between)
	}
	b.ReportMetric(ours.Seconds()/float64(b.N), "inspect-s")
	b.ReportMetric(theirs.Seconds()/ours.Seconds(), "tshark/inspect")
}
