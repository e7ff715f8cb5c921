package client

import (
	"fmt"
	"math"
	"strings"
	"time"

	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/batchfit/batchfit/internal/buffer"
	"github.com/batchfit/batchfit/internal/footprint"
	"github.com/batchfit/batchfit/internal/frame"
	"github.com/batchfit/batchfit/internal/observe"
	"github.com/batchfit/batchfit/internal/produce"
	"github.com/batchfit/batchfit/protocol"
)

// api is the handler of an API. With the zero value, its requests and responses pass unread.
type api struct {
	// beforeAuthentication is true if a broker accepts the request from a client that has not authenticated.
	beforeAuthentication bool
	// request reads a request before it joins the pipeline.
	request func(*reader, *produce.Request, protocol.RequestHeader) error
	// response returns what the client gets in place of the broker's response, or nil for that.
	response func(*Conn, *produce.Request, time.Time) (kmsg.Response, error)
	// edit reads or changes the broker's response without decoding all of it. An API has at most one of edit and response.
	edit func(*Conn, *produce.Request) error
	// stream does what edit does to a large response as it arrives.
	stream func(*Conn, *produce.Request, *frame.Relay) error
}

func (a *api) streams() bool { return a.response == nil }

// apis is set by init, since the handlers refer to it.
var apis [kmsg.MaxKey + 1]api

func apiOf(key kmsg.Key) *api {
	if key > kmsg.MaxKey { // a vendor's own
		return new(api)
	}
	return &apis[key]
}

func init() {
	watched := api{request: watchRequest, edit: watchHeld, stream: watchStreamed}
	apis = [len(apis)]api{
		kmsg.Produce:          {request: decodeProduce, response: produceResponse},
		kmsg.Fetch:            {request: limitFetch, edit: editFetch, stream: streamFetch},
		kmsg.ShareFetch:       {request: limitFetch, edit: shareFetch.edit, stream: shareFetch.stream},
		kmsg.Metadata:         {request: readMetadataRequest, edit: editMetadata, stream: streamMetadata},
		kmsg.OffsetCommit:     watched,
		kmsg.TxnOffsetCommit:  watched,
		kmsg.JoinGroup:        watched,
		kmsg.SyncGroup:        watched,
		kmsg.OffsetFetch:      {request: watchRequest},
		kmsg.Heartbeat:        {request: watchRequest},
		kmsg.EndTxn:           {request: decodeEndTxn},
		kmsg.ApiVersions:      {beforeAuthentication: true, request: noteSoftware, response: lowerVersions},
		kmsg.SASLHandshake:    {beforeAuthentication: true, request: beginSASL},
		kmsg.SASLAuthenticate: {beforeAuthentication: true, request: readSASLRequest, edit: readSASLResponse},
	}
	for key := range apis { // FindCoordinator and the rest, which hold little but addresses
		if apis[key].response == nil && apis[key].edit == nil && protocol.CarriesAddresses(kmsg.Key(key), math.MaxInt16) {
			apis[key].response = rewriteAddresses
		}
	}
}

func decodeProduce(r *reader, request *produce.Request, header protocol.RequestHeader) error {
	if len(header.ClientID) > len(request.ClientID) { // rules and lookups need all of it
		request.Memory.Take(len(header.ClientID))
		request.ClientID = string(header.ClientID)
	}
	admit := func(entries int) error {
		if most := footprint.Decoded(r.shared.Config) / bytesPerEntry; entries > most {
			return fmt.Errorf("a Produce request counts more than %d topics, partitions and tagged fields; raise --max-client-request", most)
		}
		request.Memory.Take(entries * bytesPerEntry)
		return nil
	}
	return r.shared.Produce.DecodeProduce(request, header, &r.budget, admit, r.now)
}

func produceResponse(c *Conn, r *produce.Request, now time.Time) (kmsg.Response, error) {
	if resp, changed := r.ProduceResponse(now); c.route.Rewrite(routeID(r), resp) || changed {
		return resp, nil
	}
	return nil, nil
}

func decodeEndTxn(r *reader, request *produce.Request, header protocol.RequestHeader) error {
	r.shared.Produce.DecodeEndTxn(request, header, r.now)
	return nil
}

// noteSoftware also responds, as a broker would, to a version that is too new for the proxy to read.
func noteSoftware(r *reader, request *produce.Request, header protocol.RequestHeader) error {
	r.consumer.Request(r.who, request.Frame.B, header, r.now)
	if header.Version >= 3 {
		name, version := protocol.ClientSoftware(request.Frame.B, header)
		r.who.Software, r.who.SoftwareVersion = strings.Clone(observe.Text(name)), strings.Clone(observe.Text(version))
	}
	if header.Version > protocol.MaxVersion(kmsg.ApiVersions) {
		request.Response = &buffer.Buffer{B: protocol.AppendResponse(nil, header.CorrelationID, protocol.UnsupportedAPIVersions())}
	}
	return nil
}

func lowerVersions(c *Conn, r *produce.Request, _ time.Time) (kmsg.Response, error) {
	versions, err := protocol.DecodeAPIVersions(r.Response.B, r.Version)
	if err != nil {
		return nil, err
	}
	lowered := protocol.LowerVersions(versions)
	if versions.ErrorCode == 0 {
		c.versions.Store(&kmsg.ApiVersionsResponse{ApiKeys: versions.ApiKeys})
	}
	if lowered {
		return versions, nil
	}
	return nil, nil
}
