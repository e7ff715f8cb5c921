package proxy_test

import (
	"fmt"
	"strings"
	"testing"

	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/batchfit/batchfit/config"
	k "github.com/batchfit/batchfit/internal/testkit/kafkatest"
	"github.com/batchfit/batchfit/internal/testkit/proxytest"
	"github.com/batchfit/batchfit/proxy"
)

func TestBadRequestEndsItsOwnConnectionWithTheCauseLogged(t *testing.T) {
	for cause, bytes := range map[string][]byte{
		"speaks TLS":               {0x16, 3, 1, 2, 0, 1, 0, 1},
		"speaks HTTP":              []byte("GET /metrics HTTP/1.1\r\n\r\n"),
		"its length is -1":         {0xff, 0xff, 0xff, 0xff},
		"over the limit":           {0x7f, 0, 0, 0},
		"ends inside its header":   {0, 0, 0, 5, 0, 0, 0, 0, 0},
		"ends before its contents": rawRequest(0, 7, "\x00"),
		"Produce v99":              rawRequest(0, 99, ""),
	} {
		t.Run(cause, func(t *testing.T) {
			broker, p, client := start(t)
			other := p.Dial()
			client.Send(k.Produce(topic, large(1)))
			client.SendRaw(bytes)
			k.WantCode(t, client.Response(), nil)
			client.WantClosed()
			p.WantLog(`"fault":"bad_request"`, cause)
			k.Equal(t, "faults", p.Faults("bad_request"), 1)
			k.WantCode(t, other.Produce(topic, small(2)), nil)
			wantStored(t, broker, large(1), small(2))
		})
	}
}

func TestBadResponseToAPieceIsNeverAnAcknowledgement(t *testing.T) {
	for cause, script := range map[string]func(*k.Exchange){
		"not the one awaited":      func(e *k.Exchange) { e.Raw = k.ResponseFrame(e.CorrelationID+1, e.Responses()) },
		"ends before its contents": func(e *k.Exchange) { e.Raw = k.ResponseFrame(e.CorrelationID, &kmsg.HeartbeatResponse{}) },
		"leaves out a partition":   func(e *k.Exchange) { e.Responses().Topics = nil },
		"closed the connection":    func(e *k.Exchange) { e.Hangup = true },
	} {
		t.Run(cause, func(t *testing.T) {
			broker, p, client := start(t)
			broker.OnProduce(5, script)
			client.Send(k.Produce(topic, large(1)))
			client.WantClosed()
			p.WantLog("connection failed", cause)
			p.WantLog("not delivered in full")
		})
	}
}

func TestPortInUseIsNamed(t *testing.T) {
	broker, p, _ := start(t)
	cfg := config.Default()
	cfg.Brokers, cfg.Listen = []string{broker.Addr()}, fmt.Sprint("127.0.0.1:", p.Port()+3)
	_, err := proxy.Listen(cfg, proxy.Options{})
	k.Contains(t, fmt.Sprint(err), "--listen", cfg.Listen)

	cfg.Listen, cfg.Admin = "127.0.0.1:0", p.AdminAddr()
	_, err = proxy.Listen(cfg, proxy.Options{})
	k.Contains(t, fmt.Sprint(err), "--admin", cfg.Admin)
}

func TestClientIDsStayTextAndTheirSeriesAreCapped(t *testing.T) {
	_, p, client := start(t, func(c *config.Config) { c.MaxLabels = 10 })
	client.ID = "bad \xff\xfe \"id\"\n\x1b[31m"
	k.WantCode(t, client.Produce(topic, large(1)), nil)
	k.Equal(t, "series of the bad id", p.Metric("batchfit_batches_total", "bad \uFFFD"), 1)
	p.WantLog(`\"id\"\n\u001b[31m`)

	for i := range 100 {
		client.ID = fmt.Sprint("client-", i)
		k.WantCode(t, client.Produce(topic, small(2)), nil)
	}
	k.Equal(t, "series", len(p.Series("batchfit_batches_total")), 11)
	k.Equal(t, "the rest", p.Metric("batchfit_batches_total", `client_id="(other)"`), 91)
}

func TestStormOfOversizedBatchesGivesOneLineAndASummary(t *testing.T) {
	_, p, client := start(t, proxytest.Mode(config.Reject))
	batch := large(1)
	copy(batch.Records[0].Value, "secret contents")
	for range 200 {
		batch.Records[0].Timestamp++
		client.Produce(topic, batch)
	}
	p.Stop()
	p.WantLog("summary: oversized batch rejected", `"batches":199`)
	k.Equal(t, "lines", strings.Count(p.Log(), "oversized"), 2)
	k.Equal(t, "contents in the log", strings.Contains(p.Log(), "secret"), false)
}
