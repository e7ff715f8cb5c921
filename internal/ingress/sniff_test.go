package ingress

import (
	"testing"

	"github.com/twmb/franz-go/pkg/kmsg"

	k "github.com/batchfit/batchfit/internal/testkit/kafkatest"
)

func TestFirstBytesTellTheProtocol(t *testing.T) {
	request := string(kmsg.NewRequestFormatter(kmsg.FormatterClientID("app")).AppendRequest(nil, &kmsg.ApiVersionsRequest{Version: 3}, 1))
	for start, want := range map[string]Protocol{
		request: Kafka, request[:9]: Silent, string(kmsg.NewRequestFormatter().AppendRequest(nil, new(kmsg.MetadataRequest), 1)): Kafka,
		"\x00\x00\x02\x70\x60\x82\x02\x6c\x06\x09\x2a\x86\x48\x86": Kafka, "\x16\x03\x01\x02\x00": TLS, "\x16\x03": Silent, "\x16\x09\x00\x00": Other,
		"G": Other, "\x00\x00\x00\x20\x00\x03\x00\x00user\x00postgres": Other,
	} {
		k.Equal(t, start, protocolOf([]byte(start)), want)
	}
}
