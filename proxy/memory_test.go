package proxy_test

import (
	"bytes"
	"fmt"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/twmb/franz-go/pkg/kbin"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/batchfit/batchfit/config"
	k "github.com/batchfit/batchfit/internal/testkit/kafkatest"
	"github.com/batchfit/batchfit/internal/testkit/loadtest"
	"github.com/batchfit/batchfit/internal/testkit/proxytest"
	"github.com/batchfit/batchfit/protocol"
)

// With smallPools, frames have 4 MiB: a quarter of that is left to light connections, and slow ones get half.
func smallPools(c *config.Config) { c.Memory = 8 << 20 }

// kilobytes returns a batch of about that size.
func kilobytes(n int) k.Batch { return k.Uncompressed(k.Noise(1, n, 990)) }

// takes returns how long some work takes on the bubble's clock, which stands still unless all goroutines wait.
func takes(work func()) time.Duration {
	start := time.Now()
	work()
	return time.Since(start)
}

func TestOthersNeverWaitForProducersThatAQuotaOrASlowBrokerHoldsUp(t *testing.T) {
	for cause, holdUp := range map[string]func(*k.Exchange){
		"quota":       func(e *k.Exchange) { e.Responses().ThrottleMillis = 2500 },
		"slow broker": func(*k.Exchange) { time.Sleep(2500 * time.Millisecond) },
	} {
		t.Run(cause, func(t *testing.T) {
			inBubble(t, func(t *testing.T, broker *k.Broker, p *proxytest.Proxy, client *k.Client) {
				setLimit(broker, 110_000)
				broker.Script(func(e *k.Exchange) {
					if e.Key == kmsg.Produce && e.Produce().Topics[0].Topic == "held-up" {
						holdUp(e)
					}
				})
				defer time.Sleep(time.Minute) // for the broker's script to end
				defer loadtest.FloodOn(t, p.Dial, 8, loadtest.Frame("heavy", k.Produce("held-up", kilobytes(500))))()
				for range 20 {
					time.Sleep(time.Second)
					k.Equal(t, "a light client's wait", takes(func() { k.WantCode(t, client.Produce(topic, kilobytes(40)), nil) }), 0)
				}
				time.Sleep(20*time.Second + time.Millisecond) // or the watchdog could see the next request as the heaviest
				k.Equal(t, "a heavy client's wait, once the others are down to their share", takes(func() { k.WantCode(t, client.Produce(topic, kilobytes(500)), nil) }), 0)

				k.Equal(t, "the others are served too", len(broker.Stored("held-up", 0).Records) > 4000, true)
				k.Equal(t, "connections wait", p.Metric("batchfit_memory_waiting_connections", `pool="frames"`) > 0, true)
				k.Equal(t, "they have for long", p.Metric("batchfit_memory_wait_seconds_total", `pool="frames"`) > 40, true)
				p.WantLog("connections are waiting for memory", `"heaviest_client_id":"heavy"`)
				finding := findingOf(t, p, "waiting_for_memory")
				k.Contains(t, finding.Evidence+finding.Remedy, "The client heavy held the most", "A quota or a slow broker", "Raise the producers' quota")
				k.Equal(t, "faults", p.Metric("batchfit_connection_faults_total"), 0)
			}, smallPools)
		})
	}
}

func TestManyProducersGetAsMuchStoredAsAFew(t *testing.T) {
	stored := func(producers int) (records int) {
		synctest.Test(t, func(t *testing.T) {
			broker, p := startVirtual(t, nil, smallPools)
			setLimit(broker, 110_000)
			broker.Script(func(e *k.Exchange) {
				if e.Key == kmsg.Produce {
					time.Sleep(40 * time.Millisecond)
				}
			})
			synctest.Wait()
			stop := loadtest.FloodOn(t, p.Dial, producers, loadtest.Frame("heavy", k.Produce(topic, kilobytes(500))))
			time.Sleep(2 * time.Second)
			records = len(broker.Stored(topic, 0).Records)
			stop()
			time.Sleep(time.Minute)
		})
		return records
	}
	t.Parallel()
	few, many := stored(8), stored(100)
	t.Logf("8 producers get %d records stored, and 100 get %d", few, many)
	k.Equal(t, "the pool is kept busy", few > 25_000 && many > 25_000, true)
}

func TestSenderBelowThePaceIsCutOffOnlyWhileOthersWait(t *testing.T) {
	for name, test := range map[string]struct {
		bytesPerSecond int
		others         bool
		faults         int
	}{"slow, alone": {50_000, false, 0}, "slow, with others": {50_000, true, 1}, "fast enough": {80_000, true, 0}} {
		t.Run(name, func(t *testing.T) {
			inBubble(t, func(t *testing.T, broker *k.Broker, p *proxytest.Proxy, sender *k.Client) {
				setLimit(broker, 10<<20)
				frame := loadtest.Frame("sender", k.Produce(topic, kilobytes(2000)))
				sender.SendRaw(frame[:1_000_000])
				sent := make(chan struct{})
				go func() {
					defer close(sent)
					_ = sender.SetWriteDeadline(time.Time{})
					for step := range slices.Chunk(frame[1_000_000:], test.bytesPerSecond/10) {
						time.Sleep(100 * time.Millisecond)
						if _, err := sender.Write(step); err != nil {
							return
						}
					}
					_, _ = k.ReadFrame(sender)
				}()
				if test.others {
					waited := takes(func() { k.WantCode(t, p.Dial().Produce("other", kilobytes(2000)), nil) })
					k.Equal(t, fmt.Sprint("the other's wait of ", waited, " ends soon after 5 s"), waited > 5*time.Second && waited <= 7*time.Second, test.faults > 0)
				}
				<-sent
				k.Equal(t, "faults", p.Faults("client_stalled"), test.faults)
				k.Equal(t, "the sender's records", len(broker.Stored(topic, 0).Records), 2000*(1-test.faults))
			}, smallPools)
		})
	}
}

func TestClientThatReadsNoneOfAStreamedResponseIsCutOffOnlyIfItHoldsMemory(t *testing.T) {
	for name, holds := range map[string]bool{"it holds a request": true, "it holds nothing": false} {
		t.Run(name, func(t *testing.T) {
			inBubble(t, func(t *testing.T, broker *k.Broker, p *proxytest.Proxy, consumer *k.Client) {
				setLimit(broker, 10<<20)
				respondWith(broker, consumer, largeFetch(18))
				frame := loadtest.Frame("holder", k.Produce(topic, kilobytes(2000)))
				if holds {
					go func() { _, _ = consumer.Write(frame) }()
				} else {
					time.Sleep(2 * time.Second)
					p.Dial().SendRaw(frame[:1_000_000]) // this one keeps the other waiting
				}
				time.Sleep(time.Second)
				waited := takes(func() { k.WantCode(t, p.Dial().Produce("other", kilobytes(2000)), nil) })
				k.Equal(t, fmt.Sprint("the other's wait of ", waited, " is within 7 s"), waited > 0 && waited <= 7*time.Second, true)
				k.Equal(t, "faults", p.Faults("client_stalled"), 1)
				if holds {
					p.WantLog("has not read any more of a large response for")
				} else {
					k.Receive[*kmsg.FetchResponse](consumer)
				}
			}, smallPools)
		})
	}
}

func TestRequestOverItsGuardIsNotCalledMalformed(t *testing.T) {
	_, p, client := start(t, func(c *config.Config) { c.MaxClientRequest = 1 << 20 })
	client.SendRaw([]byte{0, 0x20, 0, 0})
	client.WantClosed()
	wantOneFault(t, p, "bad_request", "from the client: a frame of 2097152 bytes is over the limit of 1048576 bytes")
	p.WantLog("raise --max-client-request", "lowered to fit the container's memory")
}

func TestResponseDoesNotWaitForTheMemoryToDescribeItsBatch(t *testing.T) {
	inBubble(t, func(t *testing.T, broker *k.Broker, p *proxytest.Proxy, client *k.Client) {
		// This batch overdraws the working memory, and keeps it while the broker holds its second piece.
		reached, open := gate(t, broker)
		inflating := k.Batch{Magic: 2, Codec: k.Gzip, Records: append(k.Noise(1, 30, 1000), loadtest.Text(3000)...)}
		client.Send(k.Produce(topic, inflating))
		<-reached
		k.Equal(t, "the wait", takes(func() { p.Dial().Produce("flagged", inflating) }), 0)
		k.Equal(t, "flagged batches", p.Batches("flagged"), 1)
		open()
		k.WantCode(t, client.Response(), nil)
	}, smallPools, func(c *config.Config) { c.Rules = []config.Rule{{Topic: "flagged", Mode: config.Flag}} })
}

func TestResponseBehindABatchThatIsSentAgainIsHeldIfThereIsMemory(t *testing.T) {
	for memory, held := range map[config.Size]bool{64 << 20: true, 8 << 20: false} {
		t.Run(fmt.Sprint(memory), func(t *testing.T) {
			broker, p, client := start(t, func(c *config.Config) { c.Memory = memory })
			fetched := largeFetch(18)
			alwaysRespond(broker, fetched)
			k.WantCode(t, client.Produce(topic, small(1)), nil)
			setLimit(broker, 3000)
			client.Send(k.Produce(topic, small(2)), fetched.RequestKind())
			if !held {
				client.WantClosed()
				p.WantLog(`"fault":"response_not_held"`, "raise --memory")
				wantStored(t, broker, small(1))
				return
			}
			k.WantCode(t, client.Response(), nil)
			k.Equal(t, "the same", bytes.Equal(client.Receive().AppendTo(nil), fetched.AppendTo(nil)), true)
			k.Eventually(t, "all memory is given back", func() bool { return p.Metric("batchfit_memory_bytes") == 0 })
		})
	}
}

func TestManyUnfinishedRequestsCountAgainstTheMemoryUntilTheyAreDone(t *testing.T) {
	broker, p, client := start(t)
	g := k.NewGate(t)
	broker.Script(func(e *k.Exchange) {
		if e.Key == kmsg.Heartbeat && e.Nth == 1 {
			g.Hold()
		}
	})
	client.Send(slices.Repeat([]kmsg.Request{kmsg.NewPtrHeartbeatRequest()}, 108)...)
	k.Eventually(t, "all but eight are counted, and the next one", func() bool { return p.Metric("batchfit_memory_bytes") == 101*2<<10 })
	g.Open()
	for range 108 {
		client.Receive()
	}
	k.Eventually(t, "all memory is given back", func() bool { return p.Metric("batchfit_memory_bytes") == 0 })
}

func TestRequestWithMorePartitionsThanItsGuardAllowsIsRejected(t *testing.T) {
	_, p, client := start(t, func(c *config.Config) { c.MaxClientRequest = 1 << 20 })
	body := kbin.AppendInt32([]byte("\xff\xff\x00\x01\x00\x00\x00\x00"), 3000)
	client.SendRaw(rawRequest(0, 7, string(body)+string(make([]byte, 6*3000))))
	client.WantClosed()
	wantOneFault(t, p, "bad_request", "raise --max-client-request")
}

func TestMetadataOfAnySizeNamesTheProxyAndKeepsItsTopicsAtEveryVersion(t *testing.T) {
	const advertised = "a-longer-name.proxy.test"
	broker, p, client := start(t, func(c *config.Config) { c.AdvertiseHost = advertised })
	for version := range protocol.MaxVersion(kmsg.Metadata) + 1 {
		for _, topics := range []int{1, 10_000} {
			sent := &kmsg.MetadataResponse{Version: version, Brokers: []kmsg.MetadataResponseBroker{broker.Node(1)}}
			sent.Brokers[0].Rack = new(string(make([]byte, 5000))) // so that the head takes several reads
			for i := range topics {
				sent.Topics = append(sent.Topics, kmsg.MetadataResponseTopic{Topic: new(fmt.Sprint("topic-", i))})
			}
			broker.Script(func(e *k.Exchange) {
				if req, ok := e.Request.(*kmsg.MetadataRequest); ok && len(req.Topics) > 0 {
					e.Response = sent
				}
			})
			got := k.Ask[*kmsg.MetadataResponse](client, &kmsg.MetadataRequest{Version: version, Topics: []kmsg.MetadataRequestTopic{{Topic: new(topic)}}})
			want := *sent
			want.Brokers = []kmsg.MetadataResponseBroker{{NodeID: 1, Host: advertised, Port: int32(p.Port() + 2), Rack: sent.Brokers[0].Rack}}
			k.Equal(t, fmt.Sprint("the same at v", version, " with ", topics), bytes.Equal(got.AppendTo(nil), want.AppendTo(nil)), true)
		}
	}
}

func TestLargeShareFetchResponseStreamsAndNamesTheProxy(t *testing.T) {
	broker, p, client := start(t, smallPools) // it could not be held
	records := k.Noise(1, 1, 10<<20)[0].Value
	node := broker.Node(1)
	respondWith(broker, client, &kmsg.ShareFetchResponse{
		Version: 1, NodeEndpoints: []kmsg.ShareFetchResponseNodeEndpoint{{NodeID: 1, Host: node.Host, Port: node.Port}},
		Topics: []kmsg.ShareFetchResponseTopic{{Partitions: []kmsg.ShareFetchResponseTopicPartition{{Records: records}}}},
	})
	got := k.Receive[*kmsg.ShareFetchResponse](client)
	k.Equal(t, "the same records", bytes.Equal(got.Topics[0].Partitions[0].Records, records), true)
	k.Equal(t, "port", int(got.NodeEndpoints[0].Port), p.Port()+2)
}

func TestBridgeThatHasToWaitForFramesStillConvertsEveryBatch(t *testing.T) {
	broker, p, _ := start(t, func(c *config.Config) { c.Memory, c.Bridge = 256<<10, true })
	batch := k.Batch{Magic: 1, Codec: k.Gzip, Records: k.Noise(1, 100, 300)}
	var clients []*k.Client
	for i := range 20 {
		clients = append(clients, p.Dial())
		clients[i].Send(k.Produce(fmt.Sprint("topic-", i), batch, batch))
	}
	for i, client := range clients {
		client.Receive()
		k.SameValues(t, k.Values(broker.Stored(fmt.Sprint("topic-", i), 1).Records), k.Values(batch.Records))
	}
	k.Eventually(t, "all memory is given back", func() bool { return p.Metric("batchfit_memory_bytes") == 0 })
}
