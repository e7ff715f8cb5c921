package proxy_test

import (
	"testing"
	"testing/synctest"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	k "github.com/batchfit/batchfit/internal/testkit/kafkatest"
	"github.com/batchfit/batchfit/internal/testkit/proxytest"
)

func transactional(batch k.Batch, sequence int32, timeout time.Duration) *kmsg.ProduceRequest {
	batch.Producer = &k.Producer{ID: 7, Sequence: sequence, Transactional: true}
	req := withTimeout(k.Produce(topic, batch), timeout)
	req.TransactionID = new("txn")
	return req
}

func endTxn(transactionalID string) *kmsg.EndTxnRequest {
	return &kmsg.EndTxnRequest{Version: 3, TransactionalID: transactionalID, ProducerID: 7}
}

func TestEndTxnStopsItsProducersPiecesAndWaitsForAllInFlight(t *testing.T) {
	inSteps(t, func(t *testing.T, s *steps) {
		batch := twelvePieces(1)
		s.client.Send(transactional(batch, 0, time.Minute), transactional(small(2), 108, time.Minute))
		s.respond(nil)
		s.wantInFlight(5)
		coordinator := s.proxy.Dial()
		k.Ask[*kmsg.EndTxnResponse](coordinator, endTxn("another"))
		coordinator.Send(endTxn("txn"))
		for left := 5; left > 0; left-- {
			time.Sleep(2 * time.Second)
			s.wantInFlight(left)
			k.Equal(t, "EndTxn requests while a piece is in flight", len(s.broker.Requests(kmsg.EndTxn)), 1)
			s.respond(nil)
		}
		k.Receive[*kmsg.EndTxnResponse](coordinator)
		k.WantCode(t, s.client.Response(), kerr.RequestTimedOut)
		k.WantCode(t, s.client.Response(), kerr.RequestTimedOut)
		s.wantInFlight(0)

		s.letGo()
		s.client.Send(transactional(large(3), 6*9, time.Minute))
		k.WantCode(t, s.client.Response(), nil)
		wantStored(t, s.broker, k.Uncompressed(batch.Records[:6*9]), large(3))
	})
}

func TestEndTxnBehindABatchOnTheSameConnectionLetsItFinish(t *testing.T) {
	broker, _, client := start(t)
	client.Send(transactional(large(1), 0, time.Minute), endTxn("txn"), transactional(large(2), 45, time.Minute))
	k.WantCode(t, client.Response(), nil)
	k.Receive[*kmsg.EndTxnResponse](client)
	k.WantCode(t, client.Response(), nil)
	wantStored(t, broker, large(1), large(2))
}

func TestEndTxnThatWasHeldIsDroppedOnceItsClientHasGone(t *testing.T) {
	inBubble(t, func(t *testing.T, broker *k.Broker, p *proxytest.Proxy, client *k.Client) {
		reached, open := gate(t, broker)
		client.Send(transactional(large(1), 0, time.Minute))
		<-reached
		coordinator := p.Dial()
		coordinator.Send(endTxn("txn"))
		time.Sleep(10 * time.Second)
		k.Must(t, coordinator.Close())
		synctest.Wait()
		open()
		k.WantCode(t, client.Response(), kerr.RequestTimedOut)
		time.Sleep(time.Second)
		k.Equal(t, "EndTxn requests", len(broker.Requests(kmsg.EndTxn)), 0)
	})
}

func TestEndTxnStopsABatchThatWaitsForItsBrokerToBeIdentified(t *testing.T) {
	inBubble(t, func(t *testing.T, broker *k.Broker, p *proxytest.Proxy, client *k.Client) {
		slowFirstRequest(broker, 10*time.Second)
		client.Send(transactional(large(1), 0, time.Minute))
		synctest.Wait()
		k.Ask[*kmsg.EndTxnResponse](p.Dial(), endTxn("txn"))
		k.WantCode(t, client.Response(), kerr.RequestTimedOut)
		wantStored(t, broker)
	})
}

func TestEndTxnOfAnotherEpochStopsNothing(t *testing.T) {
	broker, p, client := start(t)
	reached, open := gate(t, broker)
	client.Send(transactional(large(1), 0, time.Minute))
	<-reached
	fenced := endTxn("txn")
	fenced.ProducerEpoch = 3
	k.Ask[*kmsg.EndTxnResponse](p.Dial(), fenced)
	open()
	k.WantCode(t, client.Response(), nil)
}

func TestEndTxnDoesNotWaitForAWholeBatchThatItsLeaderSitsOn(t *testing.T) {
	inBubble(t, func(t *testing.T, broker *k.Broker, p *proxytest.Proxy, client *k.Client) {
		denyConfigs(broker)
		broker.OnProduce(1, func(*k.Exchange) { <-t.Context().Done() })
		client.Send(transactional(small(1), 0, time.Minute))
		synctest.Wait()
		began := time.Now()
		k.Ask[*kmsg.EndTxnResponse](p.Dial(), endTxn("txn"))
		k.Equal(t, "delay", time.Since(began), 0)
		k.Must(t, client.Close())
	})
}
