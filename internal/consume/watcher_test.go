package consume_test

import (
	"cmp"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/batchfit/batchfit/internal/consume"
	"github.com/batchfit/batchfit/internal/diagnosis"
	"github.com/batchfit/batchfit/internal/limits"
	"github.com/batchfit/batchfit/internal/observe"
	k "github.com/batchfit/batchfit/internal/testkit/kafkatest"
	"github.com/batchfit/batchfit/protocol"
)

// scene is one client, with a connection at a time, and the diagnosis that hears of it.
type scene struct {
	*testing.T
	engine  *diagnosis.Engine
	topics  *limits.Table
	watcher *consume.Watcher
	who     observe.Client
	now     time.Time
}

func newScene(t *testing.T, clientID string) *scene {
	s := &scene{T: t, engine: diagnosis.New(), topics: limits.NewTable(), who: observe.Client{ID: clientID, Host: "127.0.0.1", User: "app"}, now: time.Unix(1_700_000_000, 0)}
	s.watcher = &consume.Watcher{Consumers: &s.engine.Consumers, Topics: s.topics}
	return s
}

func (s *scene) reconnect() {
	s.watcher.Closed(s.now)
	s.watcher = &consume.Watcher{Consumers: &s.engine.Consumers, Topics: s.topics}
}

func (s *scene) request(req kmsg.Request) ([]byte, protocol.RequestHeader) {
	frame := kmsg.NewRequestFormatter(kmsg.FormatterClientID(s.who.ID)).AppendRequest(nil, req, 1)
	h, err := protocol.ParseRequestHeader(frame)
	k.Must(s, err)
	return frame, h
}

func (s *scene) exchange(req kmsg.Request, resp kmsg.Response) {
	s.now = s.now.Add(time.Second)
	frame, h := s.request(req)
	s.watcher.Request(s.who, frame, h, s.now)
	if resp == nil {
		resp = req.ResponseKind()
	}
	resp.SetVersion(req.GetVersion())
	response := k.ResponseFrame(1, resp)
	if r, wanted := s.watcher.Response(1, len(response)); wanted {
		s.watcher.Read(r, new(protocol.CursorIn(response)), s.now)
	}
}

// want compares the findings' kinds and states, and returns the first.
func (s *scene) want(what, findings string) (first diagnosis.Finding) {
	s.Helper()
	var got []string
	for i, f := range s.engine.Report(s.now).Findings {
		if got = append(got, f.Kind+" "+f.State); i == 0 {
			first = f
		}
	}
	k.Equal(s, what, strings.Join(got, ", "), findings)
	return first
}

// batch takes about 20 KB.
var batch = k.Uncompressed(k.Noise(1, 20, 1000)).Encode()

func fetchRequest(version int16, offset int64, maxBytes int32) *kmsg.FetchRequest {
	return &kmsg.FetchRequest{Version: version, MaxBytes: maxBytes, Topics: []kmsg.FetchRequestTopic{{
		Topic: "events", Partitions: []kmsg.FetchRequestTopicPartition{{FetchOffset: offset, PartitionMaxBytes: maxBytes}},
	}}}
}

func fetchResponse(records []byte) *kmsg.FetchResponse {
	return &kmsg.FetchResponse{Topics: []kmsg.FetchResponseTopic{{Topic: "events", Partitions: []kmsg.FetchResponseTopicPartition{{HighWatermark: 20, RecordBatches: records}}}}}
}

// fetch has a broker respond to a Fetch of a log that holds batch.
func (s *scene) fetch(version int16, offset int64, maxBytes int32) {
	records := batch
	if offset >= 20 {
		records = nil
	} else if version < protocol.FirstWholeFetch {
		records = batch[:min(len(batch), int(maxBytes))]
	}
	s.exchange(fetchRequest(version, offset, maxBytes), fetchResponse(records))
}

func TestOldFetchThatNeverGetsAWholeBatchIsStuckUntilItMovesOn(t *testing.T) {
	s := newScene(t, "no-kafka-client")
	for range 3 {
		s.want("before the third attempt", "")
		s.fetch(0, 0, 5000)
	}
	f := s.want("then", "fetch_size_too_small active")
	k.Contains(t, f.Evidence, "offset 0 in partition 0 of events", "5000 bytes", fmt.Sprint(len(batch)))
	k.Contains(t, f.Remedy, "Set the consumer's maxBytes to 26000.", "--limit 5000", "offset 20")
	k.Equal(t, "user", f.User, "app")
	s.fetch(0, 0, 26000)
	s.fetch(0, 20, 26000)
	k.Equal(t, "id", s.want("once it has moved on", "fetch_size_too_small ended").ID, f.ID)
}

func TestClientThatAsksForTheNextOffsetInsteadSkipsRecords(t *testing.T) {
	for name, fix := range map[string]func(*scene){
		"a larger size":           func(s *scene) { s.fetch(0, 20, 26000) },
		"five minutes of no skip": func(s *scene) { s.now = s.now.Add(5 * time.Minute) },
	} {
		s := newScene(t, "no-kafka-client")
		for offset := range int64(16) {
			s.fetch(0, 5+offset, 5000)
		}
		f := s.want("findings", "fetch_size_skips_records active")
		k.Contains(t, f.Evidence, "skipped offset 5 in partition 0 of events, and 14 more up to offset 19")
		k.Contains(t, f.Remedy, "maxBytes to 26000", "back to offset 5", "--limit 5000")
		fix(s)
		s.want("after "+name, "fetch_size_skips_records ended")
	}
}

func TestEmptyResponseAtTheLastOffsetCountsOnlyIfTheTopicHasHadALargerBatch(t *testing.T) {
	s := newScene(t, "no-kafka-client")
	for range 3 {
		s.exchange(fetchRequest(0, 19, 5000), fetchResponse(nil))
	}
	s.want("while it may be a transaction's marker", "")
	s.engine.Batch(&observe.Batch{Time: s.now, Topic: "events", Bytes: 6000, Limit: 1 << 20, Outcome: observe.Fit})
	s.want("then", "fetch_size_too_small active")
}

func TestUnknownLibraryGetsTheSettingOfEachThatIsLikely(t *testing.T) {
	s := newScene(t, "billing")
	for range 3 {
		s.fetch(2, 0, 5000)
	}
	k.Contains(t, s.want("findings", "fetch_size_too_small active").Remedy, "In Java, set the consumer's max.partition.fetch.bytes to 26000; in kafka-python,")
	s.now = s.now.Add(time.Hour)
	s.want("an hour after it gave up", "fetch_size_too_small ended")
}

func TestHealthyFetchesGiveNoFinding(t *testing.T) {
	for name, attempt := range map[string]func(*scene, int){
		"at the log's end":            func(s *scene, _ int) { s.fetch(0, 20, 5000) },
		"doubling the size":           func(s *scene, i int) { s.fetch(0, 0, 100<<i) },
		"doubling it for each record": func(s *scene, i int) { s.fetch(0, int64(i/2), 15000<<(i%2)) },
		"a second batch cut off": func(s *scene, _ int) {
			s.exchange(fetchRequest(0, 0, 30000), fetchResponse(append(batch[:len(batch):len(batch)], batch[:900]...)))
		},
		"throttled now and then": func(s *scene, i int) { s.exchange(fetchRequest(1, int64(i/2), 30000), fetchResponse(nil)) },
		"reading a response that is larger than asked for": func(s *scene, _ int) {
			s.fetch(11, 0, 5000)
			s.fetch(11, 20, 5000)
			s.reconnect()
		},
		"closing after a response that fits": func(s *scene, _ int) {
			s.fetch(11, 0, 30000)
			s.reconnect()
		},
		"closing after each of several batches": func(s *scene, i int) {
			s.exchange(fetchRequest(11, int64(20*i), 5000), fetchResponse(batch))
			s.reconnect()
		},
	} {
		s := newScene(t, "billing")
		for i := range 12 {
			attempt(s, i)
		}
		s.want(name, "")
	}
}

func TestClientThatClosesOnALargeResponseIsStuckUntilItMovesOn(t *testing.T) {
	s := newScene(t, "rdkafka")
	for range 5 {
		s.want("before the fifth attempt", "")
		s.fetch(11, 0, 5000)
		s.reconnect()
	}
	f := s.want("then", "fetch_response_too_large active")
	k.Contains(t, f.Evidence, "offset 0 in partition 0 of events")
	k.Contains(t, f.Remedy, "receive.message.max.bytes to 26000", "--limit 5000")
	s.fetch(11, 0, 5000)
	s.fetch(11, 20, 5000)
	s.want("once it has moved on", "fetch_response_too_large ended")
}

func TestMemberWithoutAFetchVersionIsFoundOnlyIfItNeverFetches(t *testing.T) {
	join := func(oldestFetch int16) *scene {
		s := newScene(t, "consumer-1")
		s.exchange(&kmsg.ApiVersionsRequest{}, nil)
		s.watcher.Broker(&kmsg.ApiVersionsResponse{ApiKeys: []kmsg.ApiVersionsResponseApiKey{{ApiKey: kmsg.Fetch.Int16(), MinVersion: oldestFetch}}})
		s.exchange(&kmsg.JoinGroupRequest{Version: 1, Group: "billing"}, nil)
		s.exchange(&kmsg.OffsetFetchRequest{Version: 2, Group: "billing"}, nil)
		return s
	}
	wait := func(s *scene) *scene {
		for range 20 {
			s.exchange(&kmsg.HeartbeatRequest{Group: "billing"}, nil)
		}
		return s
	}
	wait(join(0)).want("on Kafka 3", "")
	fetching := join(4)
	fetching.fetch(4, 20, 5000)
	wait(fetching).want("if it fetches", "")

	s := wait(join(4))
	k.Equal(t, "group", s.want("on Kafka 4", "consumer_too_old active").Group, "billing")
	s.reconnect()
	s.who.ID = "consumer-billing-1"
	s.exchange(&kmsg.JoinGroupRequest{Version: 9, Group: "billing"}, nil)
	s.want("after the upgrade", "consumer_too_old ended")
}

func (s *scene) commit(partitions int, err *kerr.Error) {
	req, resp := kmsg.OffsetCommitRequestTopic{Topic: "events"}, kmsg.OffsetCommitResponseTopic{Topic: "events"}
	for range partitions {
		req.Partitions = append(req.Partitions, kmsg.OffsetCommitRequestTopicPartition{})
		resp.Partitions = append(resp.Partitions, kmsg.OffsetCommitResponseTopicPartition{ErrorCode: cmp.Or(err, new(kerr.Error)).Code})
	}
	s.exchange(&kmsg.OffsetCommitRequest{Version: 8, Group: "billing", Topics: []kmsg.OffsetCommitRequestTopic{req}},
		&kmsg.OffsetCommitResponse{Topics: []kmsg.OffsetCommitResponseTopic{resp}})
}

func TestCommitIsTooLargeUntilOneAsLargeIsStored(t *testing.T) {
	s := newScene(t, "rdkafka")
	for range 5 {
		s.commit(2, kerr.UnknownServerError)
		s.commit(500, kerr.RebalanceInProgress)
	}
	s.want("after other errors", "")
	s.commit(500, kerr.InvalidCommitOffsetSize)
	f := s.want("then", "commit_too_large active")
	k.Contains(t, f.Evidence+f.Remedy, "billing", "500 partitions", "INVALID_COMMIT_OFFSET_SIZE", "__consumer_offsets topic's max.message.bytes")
	s.commit(2, nil)
	s.want("after a smaller one", "commit_too_large active")
	s.commit(500, nil)
	s.want("after one as large", "commit_too_large ended")

	s.commit(500, kerr.InvalidCommitOffsetSize)
	s.commit(2, nil)
	k.Equal(t, "id", s.want("when it recurs", "commit_too_large active").ID, f.ID)
	s.now = s.now.Add(5 * time.Minute)
	s.want("after five minutes of smaller ones", "commit_too_large ended")
}

func TestAssignmentIsTooLargeWhicheverMemberLeads(t *testing.T) {
	s := newScene(t, "")
	sync := func(leader string, code int16) {
		s.who.ID = leader
		s.exchange(&kmsg.SyncGroupRequest{Version: 3, Group: "billing", GroupAssignment: []kmsg.SyncGroupRequestGroupAssignment{{MemberAssignment: make([]byte, 20_000)}}},
			&kmsg.SyncGroupResponse{ErrorCode: code})
	}
	for _, leader := range []string{"a", "b", "c"} {
		s.want("before the third attempt", "")
		sync(leader, kerr.UnknownServerError.Code)
	}
	k.Contains(t, s.want("then", "assignment_too_large active").Remedy, "max.message.bytes to 26000")
	sync("a", 0)
	s.want("once it is stored", "assignment_too_large ended")
}

func TestStuckConsumersAreBoundedAndEndedOnesMakeWay(t *testing.T) {
	s := newScene(t, "")
	stick := func(id string) {
		for range 3 {
			s.engine.Consumers.Stalled(&diagnosis.Stall{Kind: diagnosis.FetchTooSmall, Client: observe.Client{ID: id}, Topic: "events", Allowed: 1, Bytes: 2}, s.now)
		}
	}
	for i := range 5000 {
		stick(fmt.Sprint(i))
	}
	report := s.engine.Report(s.now)
	k.Equal(t, "findings, and notes of further ones", fmt.Sprint(len(report.Findings), report.Notes), "500 []")
	s.now = s.now.Add(2 * time.Hour)
	stick("late")
	first := s.engine.Report(s.now).Findings[0]
	k.Equal(t, "the first finding", first.ClientID+" "+first.State, "late active")
}

func TestHealthyFetchAllocatesNothing(t *testing.T) {
	s := newScene(t, "billing")
	frame, h := s.request(fetchRequest(12, 0, 1<<20))
	k.Equal(t, "allocations", testing.AllocsPerRun(100, func() {
		s.watcher.Request(s.who, frame, h, s.now)
		s.watcher.Response(1, 1000)
	}), 0)
}
