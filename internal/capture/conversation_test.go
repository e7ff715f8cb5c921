package capture_test

import (
	"encoding/binary"
	"fmt"
	"strings"
	"testing"

	"github.com/gopacket/gopacket/layers"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	k "github.com/batchfit/batchfit/internal/testkit/kafkatest"
)

func TestCaptureHasTheUserThatTheBrokerAccepted(t *testing.T) {
	for _, c := range []struct {
		mechanism string
		messages  []string // the client's and the broker's, in turn
		user      string
	}{
		{"PLAIN", []string{"\x00app\x00secret", ""}, "app"},
		{"SCRAM-SHA-256", []string{"n,,n=app,r=nonce", "r=nonce", "p=secret", "v=signature"}, "app"},
		{"OAUTHBEARER", []string{"n,a=app,\x01auth=Bearer secret\x01\x01", ""}, "app"},
		{"OAUTHBEARER", []string{"n,a=app,\x01auth=Bearer secret\x01\x01", `{"status":"invalid_token"}`}, ""},
	} {
		for handshake := range int16(2) {
			w := newWire(50000)
			w.exchange(&kmsg.SASLHandshakeRequest{Version: handshake, Mechanism: c.mechanism}, new(kmsg.SASLHandshakeResponse))
			for i, message := range c.messages {
				if handshake == 0 {
					w.write(i%2 == 0, append(binary.BigEndian.AppendUint32(nil, uint32(len(message))), message...))
				} else if i%2 == 0 {
					w.exchange(&kmsg.SASLAuthenticateRequest{Version: 2, SASLAuthBytes: []byte(message)}, &kmsg.SASLAuthenticateResponse{SASLAuthBytes: []byte(c.messages[i+1])})
				}
			}
			w.produce(50, kerr.MessageTooLarge.Code)
			report, _, _ := read(t, ethernet.file(t, w.segments), 20_000)
			what := fmt.Sprint(c.mechanism, " after SaslHandshake v", handshake)
			k.Equal(t, what, report.Clients[0].User+" "+report.Findings[0].User, c.user+" "+c.user)
			k.Equal(t, what+" shows a secret", strings.Contains(fmt.Sprint(report), "secret"), false)
		}
	}
}

func TestCaptureGivesAdviceForTheBrokerThatAnotherConnectionShowed(t *testing.T) {
	asking, old := newWire(50000), newWire(50001)
	asking.exchange(new(kmsg.ApiVersionsRequest), &kmsg.ApiVersionsResponse{ApiKeys: []kmsg.ApiVersionsResponseApiKey{{MaxVersion: 2}}}) // Kafka 0.10
	old.exchange(&kmsg.MetadataRequest{Version: 2}, &kmsg.MetadataResponse{ClusterID: new("cluster")})
	old.exchange(&kmsg.FetchRequest{Version: 2}, new(kmsg.FetchResponse))
	report, _, _ := read(t, ethernet.file(t, append(asking.segments, old.segments...)), 0)
	k.Contains(t, report.Findings[0].Remedy, "Upgrade the cluster")
}

func TestCaptureShowsAConsumerThatClosesInTheMiddleOfALargeResponse(t *testing.T) {
	var segments []segment
	for port := range layers.TCPPort(5) {
		w := newWire(50000 + port)
		w.write(true, w.frame(&kmsg.FetchRequest{Version: 11, MaxBytes: 5000, Topics: []kmsg.FetchRequestTopic{{Topic: "span", Partitions: []kmsg.FetchRequestTopicPartition{{}}}}}))
		w.write(false, k.ResponseFrame(w.correlationID, &kmsg.FetchResponse{Version: 11, Topics: []kmsg.FetchResponseTopic{{
			Topic: "span", Partitions: []kmsg.FetchResponseTopicPartition{{RecordBatches: k.Uncompressed(k.Noise(1, 20, 1000)).Encode()}},
		}}})[:3000])
		w.add(true, layers.TCP{RST: true}, nil)
		segments = append(segments, w.segments...)
	}
	report, _, _ := read(t, ethernet.file(t, segments), 0)
	k.Contains(t, fmt.Sprint(report.Findings), "fetch_response_too_large", "offset 0 in partition 0 of span")
}
