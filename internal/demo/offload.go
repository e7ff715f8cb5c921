package demo

import (
	"context"
	"fmt"
	"io"
	"math/rand/v2"
)

const (
	smallRecords, smallBytes = 2997, 500
	// A batch has space for one large record, and not for two.
	largeRecords, largeBytes = 3, 3_000_000
)

// documents returns small records with a few among them that are over the limit even alone, and do not compress.
func documents() [][]byte {
	noise := rand.NewChaCha8([32]byte{1})
	values := make([][]byte, smallRecords+largeRecords)
	every := len(values) / largeRecords
	for i := range values {
		if values[i] = make([]byte, smallBytes); i%every == every/2 {
			values[i] = make([]byte, largeBytes)
		}
		_, _ = noise.Read(values[i])
	}
	return values
}

// compareOffload sends the same records through the proxy to a topic without offload and to one with it.
func compareOffload(ctx context.Context, out io.Writer, broker, proxyAddress string) error {
	values := documents()
	fmt.Fprintf(out, "\nThen it sends %d records through batchfit, of which %d have %d MB each: too large even alone.\n", len(values), largeRecords, largeBytes/1_000_000)
	fmt.Fprintf(out, "With --offload %s their values go to that topic, and a consumer reads through batchfit.\n\n", store)

	without, err := try(ctx, proxyAddress, proxyAddress, failedTopic, values)
	if err != nil {
		return fmt.Errorf("producing without offload: %w", err)
	}
	with, err := try(ctx, proxyAddress, proxyAddress, offloadedTopic, values)
	if err != nil {
		return fmt.Errorf("producing with offload: %w", err)
	}
	var withoutAtBroker, withAtBroker outcome
	for topic, o := range map[string]*outcome{failedTopic: &withoutAtBroker, offloadedTopic: &withAtBroker} {
		if err := o.read(ctx, broker, topic, values); err != nil {
			return fmt.Errorf("reading from the broker: %w", err)
		}
	}

	err = writeTable(out, "without offload", "with offload", []row{
		{"records acknowledged", without.acknowledged, with.acknowledged},
		{"rejected as too large", without.tooLarge, with.tooLarge},
		{"read back, byte for byte", without.readBack, with.readBack},
		{"stubs in the topic", withoutAtBroker.stubs, withAtBroker.stubs},
	})
	if err == nil && with.readBack != len(values) {
		err = fmt.Errorf("only %d of the %d records sent with offload were read back", with.readBack, len(values))
	}
	return err
}
